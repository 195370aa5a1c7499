//! Keeps the module loaded once a worker thread that loaded it has ended, since its threads go on.

fn main() {
    napi_build::setup();
}
