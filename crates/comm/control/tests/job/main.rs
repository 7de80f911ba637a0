//! Jobs of real sockets: on threads, on processes and in network namespaces.

mod harness;
mod links;
mod mesh;
