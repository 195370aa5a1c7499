//! A safe layer over the few parts of Node-API that the module uses: functions on numbers and
//! bytes, and a way for any thread to wake JavaScript.
//!
//! Node-API's symbols are looked up in the running program, so nothing of Node.js is needed to build.

use std::cell::RefCell;
use std::ffi::{CStr, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::{Arc, Once};

use napi_sys as sys;
use parking_lot::Mutex;
use sys::{napi_env, napi_value};

const MOST_ARGUMENTS: usize = 5;
/// In place of the length of a string that ends with a zero.
const AUTO_LENGTH: isize = -1;

/// An error's message, which is thrown.
type Fallible<T> = Result<T, &'static CStr>;
/// None is `undefined`.
pub type Returned = Fallible<Option<Value>>;
pub type Function<M> = fn(&mut M, &mut Call) -> Returned;

/// The state that one thread's functions share.
pub trait Module: Sized + 'static {
    const FUNCTIONS: &'static [(&'static CStr, Function<Self>)];

    fn new(notifier: Arc<Notifier>) -> Self;
    /// The thread's JavaScript has ended.
    fn end(&mut self);
}

pub struct Value(napi_value);

fn check(status: sys::napi_status) -> Fallible<()> {
    if status == sys::Status::napi_ok { Ok(()) } else { Err(c"a call of Node-API failed") }
}

/// Has the event loop call the function `notified` of the module's exports.
pub struct Notifier(Mutex<Option<ThreadsafeFunction>>);

struct ThreadsafeFunction(sys::napi_threadsafe_function);

// SAFETY: Node-API makes it for use from any thread.
unsafe impl Send for ThreadsafeFunction {}

impl Notifier {
    /// It does nothing once the thread's JavaScript has ended.
    pub fn notify(&self) {
        if let Some(function) = &*self.0.lock() {
            let mode = sys::ThreadsafeFunctionCallMode::nonblocking;
            // SAFETY: `clean_up` takes the function away, under this lock, before Node.js frees it.
            unsafe { sys::napi_call_threadsafe_function(function.0, null_mut(), mode) };
        }
    }
}

/// One call from JavaScript. Its handles are valid while it lasts, and it runs no JavaScript.
pub struct Call {
    env: napi_env,
    arguments: [napi_value; MOST_ARGUMENTS],
    notified: sys::napi_threadsafe_function,
}

impl Call {
    pub fn number(&self, index: usize) -> Fallible<u64> {
        let mut number = 0.0;
        // SAFETY: the handles are this call's.
        check(unsafe { sys::napi_get_value_double(self.env, self.arguments[index], &mut number) })?;
        Ok(number as u64)
    }

    /// The memory of a `Uint8Array` that is not empty.
    fn memory(&self, index: usize) -> Fallible<(*mut u8, usize)> {
        let (array, mut kind, mut len, mut data) = (self.arguments[index], 0, 0, null_mut());
        // SAFETY: the handles are this call's, and the results that are not wanted may be null.
        check(unsafe {
            let (buffer, offset) = (null_mut(), null_mut());
            sys::napi_get_typedarray_info(
                self.env, array, &mut kind, &mut len, &mut data, buffer, offset,
            )
        })?;
        if kind != sys::TypedarrayType::uint8_array || data.is_null() {
            return Err(c"expected a Uint8Array");
        }
        Ok((data.cast(), len))
    }

    pub fn bytes(&self, index: usize) -> Fallible<&[u8]> {
        let (data, len) = self.memory(index)?;
        // SAFETY: the argument keeps the memory alive. The package shares it with no other thread,
        // and only `copy_into` can change it during the call, which needs `self` to itself.
        Ok(unsafe { std::slice::from_raw_parts(data, len) })
    }

    /// Writes into a `Uint8Array`. False if the bytes do not fit.
    pub fn copy_into(&mut self, index: usize, offset: usize, bytes: &[u8]) -> Fallible<bool> {
        let (data, len) = self.memory(index)?;
        // SAFETY: as in `bytes`, and none of its slices is alive.
        let memory = unsafe { std::slice::from_raw_parts_mut(data, len) };
        let room = memory.get_mut(offset..).and_then(|rest| rest.get_mut(..bytes.len()));
        let Some(room) = room else { return Ok(false) };
        room.copy_from_slice(bytes);
        Ok(true)
    }

    pub fn new_number(&self, number: u64) -> Returned {
        let mut value = null_mut();
        // SAFETY: the environment is this call's.
        check(unsafe { sys::napi_create_double(self.env, number as f64, &mut value) })?;
        Ok(Some(Value(value)))
    }

    /// `bytes` must not be empty.
    pub fn new_array_buffer(&self, bytes: &[u8]) -> Returned {
        let (mut value, mut data) = (null_mut(), null_mut());
        // SAFETY: the environment is this call's. On success, `data` has room for the bytes.
        unsafe {
            check(sys::napi_create_arraybuffer(self.env, bytes.len(), &mut data, &mut value))?;
            data.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        }
        Ok(Some(Value(value)))
    }

    /// Says whether the event loop stays alive for the [`Notifier`]. At first it does not.
    pub fn keep_alive(&self, is_kept: bool) -> Returned {
        // SAFETY: this is the function's own thread, whose JavaScript is still running.
        check(unsafe {
            match is_kept {
                true => sys::napi_ref_threadsafe_function(self.env, self.notified),
                false => sys::napi_unref_threadsafe_function(self.env, self.notified),
            }
        })?;
        Ok(None)
    }
}

/// What Node.js holds for one thread, until `clean_up`.
struct Instance<M> {
    module: Rc<RefCell<M>>,
    notifier: Arc<Notifier>,
    exports: Vec<Export<M>>,
}

struct Export<M> {
    module: Rc<RefCell<M>>,
    function: Function<M>,
    notified: sys::napi_threadsafe_function,
}

/// Adds the module's functions to `exports`, which must have the function `notified` already.
///
/// # Safety
///
/// The arguments must be those that Node.js passes to a module as it loads.
pub unsafe fn register<M: Module>(env: napi_env, exports: napi_value) -> napi_value {
    static SYMBOLS: Once = Once::new();
    // SAFETY: the library is the running program, and is never closed.
    SYMBOLS.call_once(|| std::mem::forget(unsafe { sys::setup() }));
    // SAFETY: the caller's promise is the same.
    unsafe { finish(env, add_exports::<M>(env, exports)) }
}

unsafe fn add_exports<M: Module>(env: napi_env, exports: napi_value) -> Returned {
    // SAFETY: the handles are valid while the module loads. The instance outlives every call of its
    // functions, since only `clean_up` frees it. Hooks run last first, so that one runs before the
    // hook with which Node.js frees the threadsafe function.
    unsafe {
        let (mut callback, mut name, mut notified) = (null_mut(), null_mut(), null_mut());
        check(sys::napi_get_named_property(env, exports, c"notified".as_ptr(), &mut callback))?;
        check(sys::napi_create_string_utf8(env, c"foreshore".as_ptr(), AUTO_LENGTH, &mut name))?;
        let (unbounded, threads) = (0, 1);
        check(sys::napi_create_threadsafe_function(
            env,
            callback,
            null_mut(),
            name,
            unbounded,
            threads,
            null_mut(),
            None,
            null_mut(),
            None,
            &mut notified,
        ))?;
        check(sys::napi_unref_threadsafe_function(env, notified))?;

        let notifier = Arc::new(Notifier(Mutex::new(Some(ThreadsafeFunction(notified)))));
        let module = Rc::new(RefCell::new(M::new(notifier.clone())));
        let functions = M::FUNCTIONS.iter().map(|it| it.1);
        let all = functions.map(|function| Export { module: module.clone(), function, notified });
        let all = all.collect();
        let instance = Box::into_raw(Box::new(Instance { module, notifier, exports: all }));
        check(sys::napi_add_env_cleanup_hook(env, Some(clean_up::<M>), instance.cast()))?;

        let instance = &*instance;
        for ((name, _), export) in M::FUNCTIONS.iter().zip(&instance.exports) {
            let (name, data) = (name.as_ptr(), std::ptr::from_ref(export).cast_mut().cast());
            let (body, mut function): (sys::napi_callback, _) = (Some(call::<M>), null_mut());
            check(sys::napi_create_function(env, name, AUTO_LENGTH, body, data, &mut function))?;
            check(sys::napi_set_named_property(env, exports, name, function))?;
        }
    }
    Ok(Some(Value(exports)))
}

unsafe extern "C" fn call<M: Module>(env: napi_env, info: sys::napi_callback_info) -> napi_value {
    let (mut arguments, mut count) = ([null_mut(); MOST_ARGUMENTS], MOST_ARGUMENTS);
    let mut data = null_mut();
    // SAFETY: Node.js passes this call's handles, and fills missing arguments with `undefined`. The
    // data is the `Export` that `add_exports` gave it.
    unsafe {
        let (slots, this) = (arguments.as_mut_ptr(), null_mut());
        let status = sys::napi_get_cb_info(env, info, &mut count, slots, this, &mut data);
        if let Err(message) = check(status) {
            return finish(env, Err(message));
        }
        let export = &*data.cast::<Export<M>>();
        let mut call = Call { env, arguments, notified: export.notified };
        let run = || (export.function)(&mut export.module.borrow_mut(), &mut call);
        finish(env, catch_unwind(AssertUnwindSafe(run)).unwrap_or(Err(c"Foreshore panicked")))
    }
}

/// What a callback returns to Node.js, where null stands for `undefined`.
unsafe fn finish(env: napi_env, returned: Returned) -> napi_value {
    match returned {
        Ok(value) => value.map_or(null_mut(), |value| value.0),
        Err(message) => {
            // SAFETY: the environment is the running callback's.
            unsafe { sys::napi_throw_error(env, std::ptr::null(), message.as_ptr()) };
            null_mut()
        }
    }
}

unsafe extern "C" fn clean_up<M: Module>(instance: *mut c_void) {
    // SAFETY: it is the box from `add_exports`, and Node.js calls this once.
    let instance = unsafe { Box::from_raw(instance.cast::<Instance<M>>()) };
    *instance.notifier.0.lock() = None;
    instance.module.borrow_mut().end();
}
