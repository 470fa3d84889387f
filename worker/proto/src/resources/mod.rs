//! What groups ask for, what nodes have, and who was given what.

mod group;
mod health;
mod inventory;
mod placement;
mod ranks;
mod size;

pub use self::group::{
    Demand, Device, GroupSpec, Labels, Millicores, Restart, Roles, Strategy, Visibility, Word,
};
pub use self::health::{GpuError, Health, Usage};
pub use self::inventory::{Accelerators, Hardware, Inventory};
pub use self::placement::{Placed, PlacementRequest, RankPlacement};
pub use self::ranks::{MAX_RANKS, Ranks, RanksError};
pub use self::size::parse_size;
