//! The JavaScript package's native module. `sdk/js/src/native.ts` is its only caller.
//!
//! A request is started, and polled once, on the JavaScript thread. That answers an embedded edge's
//! gets, short pages and short searches with no change of thread. What has to wait moves to the
//! runtime, and its reply joins a queue that JavaScript is told to collect.

mod host;
#[allow(unsafe_code)]
mod napi;
mod opening;

use napi_sys::{napi_env, napi_value};

/// Node.js calls this on each thread that loads the module.
///
/// # Safety
///
/// The arguments must be those that Node.js passes.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn napi_register_module_v1(env: napi_env, exports: napi_value) -> napi_value {
    // SAFETY: the caller's promise is the same.
    unsafe { napi::register::<host::Host>(env, exports) }
}
