//! Where each rank runs. Pure functions over any number of nodes: nothing here looks at a machine or a clock.

mod bounds;
pub mod environment;
mod numbering;
mod place;
mod refusal;
mod resize;
mod slots;
mod strategy;
mod supply;

pub(crate) use self::bounds::malformation;
pub use self::numbering::Numbering;
pub use self::place::{place, place_on_nodes};
pub(crate) use self::resize::resize;
pub use self::supply::Supply;
