use std::ffi::c_void;

use ash::{ext, vk};

/// Gives each warning and error of the validation layers to `listener`, on the thread whose call
/// caused it, for as long as `instance` lives. It is an error if the layers are not installed.
///
/// # Safety
///
/// `instance` came from `entry`, is never destroyed, and was created with the validation layers if
/// they are installed, and then with `VK_EXT_debug_utils` too.
pub unsafe fn watch_validation(
    entry: &ash::Entry,
    instance: &ash::Instance,
    listener: fn(&str),
) -> Result<(), String> {
    // SAFETY: the call takes nothing but the loaded entry.
    let layers = unsafe { entry.enumerate_instance_layer_properties() }.unwrap_or_default();
    if !layers.iter().any(|it| it.layer_name_as_c_str() == Ok(c"VK_LAYER_KHRONOS_validation")) {
        return Err("they are not installed (vulkan-validationlayers on Debian)".into());
    }
    let info = vk::DebugUtilsMessengerCreateInfoEXT::default()
        .message_severity(
            vk::DebugUtilsMessageSeverityFlagsEXT::WARNING
                | vk::DebugUtilsMessageSeverityFlagsEXT::ERROR,
        )
        .message_type(
            vk::DebugUtilsMessageTypeFlagsEXT::VALIDATION
                | vk::DebugUtilsMessageTypeFlagsEXT::PERFORMANCE,
        )
        .pfn_user_callback(Some(forward))
        .user_data(listener as *mut c_void);
    let extension = ext::debug_utils::Instance::new(entry, instance);
    // SAFETY: the extension is on, and the user data is what `forward` takes it for.
    let messenger = unsafe { extension.create_debug_utils_messenger(&info, None) };
    messenger.map(drop).map_err(|error| format!("vkCreateDebugUtilsMessengerEXT gave {error:?}"))
}

/// # Safety
///
/// `data` is valid during the call, as Vulkan promises, and `listener` is a `fn(&str)`.
unsafe extern "system" fn forward(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    listener: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: by the contract above.
    let (message, listener) = unsafe {
        ((*data).message_as_c_str(), std::mem::transmute::<*mut c_void, fn(&str)>(listener))
    };
    listener(&message.unwrap_or_default().to_string_lossy());
    vk::FALSE
}
