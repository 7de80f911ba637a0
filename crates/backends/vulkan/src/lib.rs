//! An inventory of GPUs, and host memory imported into them, through Vulkan.
