//! A rank's context, member for member.

use pyo3::prelude::*;

use crate::comm::Comm;
use crate::fork::refuse_if_forked;

#[pyclass(frozen, module = "rankwise._native")]
pub struct Context(pub rankwise::Context);

#[pymethods]
impl Context {
    #[staticmethod]
    fn solo() -> Self {
        Self(rankwise::Context::solo())
    }

    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn world_size(&self) -> usize {
        self.0.world_size()
    }

    fn local_rank(&self) -> usize {
        self.0.local_rank()
    }

    fn node_rank(&self) -> usize {
        self.0.node_rank()
    }

    fn device_index(&self) -> Option<usize> {
        self.0.device_index()
    }

    fn seed(&self) -> u64 {
        self.0.seed()
    }

    fn rank_seed(&self) -> u64 {
        self.0.rank_seed()
    }

    fn restart_count(&self) -> usize {
        self.0.restart_count()
    }

    fn driver_args(&self) -> Vec<String> {
        self.0.driver_args().to_vec()
    }

    fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }

    fn coordinate(&self, axis: &str) -> Option<usize> {
        self.0.coordinate(axis)
    }

    fn axis_size(&self, axis: &str) -> Option<usize> {
        self.0.axis_size(axis)
    }

    fn has_role(&self, role: &str) -> bool {
        self.0.has_role(role)
    }

    fn metric(&self, py: Python<'_>, name: &str, value: f64) -> PyResult<()> {
        refuse_if_forked(py)?;
        self.0.metric(name, value);
        Ok(())
    }

    fn comm(&self) -> Comm {
        Comm(self.0.comm())
    }
}
