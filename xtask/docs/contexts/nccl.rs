let (address, len, stream): (u64, usize, *mut std::ffi::c_void) = given();
