//! A handle outside the driver that made it: in a worker, or in a program that has attached.

mod attach;
mod proxy;
mod proxy_call;

pub(crate) use self::attach::attach;
pub(crate) use self::proxy::Proxy;
pub(crate) use self::proxy_call::ProxyCall;
