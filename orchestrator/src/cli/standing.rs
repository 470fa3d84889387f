//! `rankwise head` and `rankwise join`.

use rankwise_worker::background::CONTROL;

use super::{print, system};
use crate::Error;
use crate::agent::Tenure;
use crate::config::Settings;
use crate::head::Purpose;
use crate::head::protocol::{HeadAddress, HostPort};
use crate::process::{keeper, raise_descriptor_limit};
use crate::signals::Endings;
use crate::site::{Outpost, node_spec};

#[derive(clap::Args)]
pub(super) struct HeadOptions {
    /// Where nodes and drivers connect. Port 0 takes a free one
    #[arg(long, value_name = "HOST:PORT")]
    listen: HostPort,
}

#[derive(clap::Args)]
pub(super) struct JoinOptions {
    /// The head's address
    #[arg(value_name = "HOST:PORT")]
    head: HostPort,
}

pub(super) fn head(HeadOptions { listen }: HeadOptions) -> Result<i32, Error> {
    raise_descriptor_limit();
    let liveness = Settings::from_environment()?.liveness_timeout;
    let serve = async move {
        let mut endings = Endings::listen().map_err(system)?;
        let outpost = Outpost::start(Purpose::Standing, Some(listen.clone()), liveness, None).await?;
        let address =
            HostPort { port: outpost.head.bound.map_or(listen.port, |bound| bound.port()), ..listen };
        print(|out| writeln!(out, "listening on {address}"))?;
        // If this machine's own agent dies, the other nodes are still worth serving.
        let number = endings.next().await;
        outpost.close().await;
        Ok(128 + number)
    };
    CONTROL.wait(serve).map_err(system)?
}

pub(super) fn join(JoinOptions { head }: JoinOptions) -> Result<i32, Error> {
    keeper::keep(&node_spec(HeadAddress::Remote(head), Tenure::Standing, None)?, None).map_err(system)
}
