//! Modules that add nothing to the names of their parameters, as a derived `Module` would.

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
};
use burn::tensor::Device;

#[derive(Clone, Debug)]
pub(super) enum Either<L, R> {
    Left(L),
    Right(R),
}

/// Evaluates `$work` on whichever module is there. With `same`, its result takes that module's place.
macro_rules! either {
    ($either:expr, $module:ident => same $work:expr) => {
        match $either {
            Either::Left($module) => Either::Left($work),
            Either::Right($module) => Either::Right($work),
        }
    };
    ($either:expr, $module:ident => $work:expr) => {
        match $either {
            Either::Left($module) => $work,
            Either::Right($module) => $work,
        }
    };
}

impl<L: Module, R: Module> Module for Either<L, R> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        either!(self, module => module.visit(visitor));
    }

    fn map<T: ModuleMapper>(self, mapper: &mut T) -> Self {
        either!(self, module => same module.map(mapper))
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        either!(self, module => module.collect_devices(devices))
    }

    fn fork(self, device: &Device) -> Self {
        either!(self, module => same module.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        either!(self, module => same module.to_device(device))
    }

    fn train(self) -> Self {
        either!(self, module => same module.train())
    }

    fn valid(&self) -> Self {
        either!(self, module => same module.valid())
    }

    fn materialize(self) -> Self {
        either!(self, module => same module.materialize())
    }
}

impl<L: ModuleDisplay, R: ModuleDisplay> ModuleDisplayDefault for Either<L, R> {
    fn content(&self, content: Content) -> Option<Content> {
        either!(self, module => module.content(content))
    }
}

impl<L: ModuleDisplay, R: ModuleDisplay> ModuleDisplay for Either<L, R> {}

/// Makes a struct the module that its field `module` is.
macro_rules! transparent {
    ($name:ident $(<$inner:ident>)?) => {
        const _: () = {
            use burn::module::{Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor};
            use burn::tensor::Device;

            impl$(<$inner: Module>)? Module for $name$(<$inner>)? {
                fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
                    self.module.visit(visitor);
                }

                fn map<T: ModuleMapper>(mut self, mapper: &mut T) -> Self {
                    self.module = Module::map(self.module, mapper);
                    self
                }

                fn collect_devices(&self, devices: Devices) -> Devices {
                    self.module.collect_devices(devices)
                }

                fn fork(mut self, device: &Device) -> Self {
                    self.module = self.module.fork(device);
                    self
                }

                fn to_device(mut self, device: &Device) -> Self {
                    self.module = self.module.to_device(device);
                    self
                }

                fn train(mut self) -> Self {
                    self.module = self.module.train();
                    self
                }

                fn valid(&self) -> Self {
                    let mut copy = self.clone();
                    copy.module = self.module.valid();
                    copy
                }

                fn materialize(mut self) -> Self {
                    self.module = self.module.materialize();
                    self
                }
            }

            impl$(<$inner: ModuleDisplay>)? ModuleDisplayDefault for $name$(<$inner>)? {
                fn content(&self, content: Content) -> Option<Content> {
                    self.module.content(content)
                }
            }

            impl$(<$inner: ModuleDisplay>)? ModuleDisplay for $name$(<$inner>)? {}
        };
    };
}

pub(super) use transparent;
