//! Takes the place of the sandbox in a build without plugins, and leaves every function to the core.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::{Call, Result, Timestamp, Write};
use foreshore_serve::Ask;
use foreshore_state::View;

use crate::store::EdgeSnapshot;

pub(crate) struct Functions;

impl Functions {
    pub fn new(_: &Path) -> Arc<Self> {
        Arc::new(Self)
    }

    pub async fn rehearse(
        &self,
        _: Arc<View<EdgeSnapshot>>,
        _: (&Call, Timestamp),
        _: &Ask,
    ) -> Result<Option<(Result<Bytes>, Write)>> {
        Ok(None)
    }
}
