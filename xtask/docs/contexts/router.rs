type Error = CommError;
