#!/usr/bin/env bash
# Builds, tests and runs Foreshore, setting up what is missing outside the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

cache=${FORESHORE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/foreshore}
target=${CARGO_TARGET_DIR:-$PWD/target}
conda=$(command -v micromamba || command -v mamba || command -v conda || true)

fail() { echo "x: $*" >&2; exit 1; }
skip() { if [ -n "${CI:-}" ]; then fail "under CI nothing may be skipped, but $*"; else echo "x: skipped: $*" >&2; fi; }

# conda_env NAME PACKAGE...: makes the environment unless it already holds just those packages.
conda_env() {
    local dir=$cache/$1
    shift
    [ "$(cat "$dir/.packages" 2>/dev/null)" = "$*" ] && return
    echo "x: installing $* into $dir" >&2
    rm -rf "$dir"
    "$conda" create --yes --quiet --prefix "$dir" --override-channels --channel conda-forge "$@" >&2
    echo "$*" >"$dir/.packages"
}

# The pinned toolchain, whose prebuilt RocksDB saves a quarter of an hour for each profile.
use_conda() {
    conda_env env rust=1.96.0 rust-std-wasm32-unknown-unknown=1.96.0 rocksdb=11.8.1 libclang
    local env=$cache/env host cc
    export PATH=$env/bin:$PATH ROCKSDB_LIB_DIR=$env/lib LIBCLANG_PATH=$env/lib
    host=$(rustc --print host-tuple)
    cc=$(compgen -G "$env/bin/*-conda-*-cc" || command -v cc) || fail "no C compiler found"
    BINDGEN_EXTRA_CLANG_ARGS="-isystem $("$cc" -print-file-name=include)"
    export BINDGEN_EXTRA_CLANG_ARGS "CC_${host//-/_}=$cc"
    host=$(echo "$host" | tr 'a-z-' 'A-Z_')
    export "CARGO_TARGET_${host}_LINKER=$cc"
    export "CARGO_TARGET_${host}_RUSTFLAGS=-Clink-arg=-Wl,-rpath,$env/lib"
}

use_rustup() {
    local lacks=()
    command -v cargo >/dev/null || lacks+=("Rust 1.95 or later (https://rustup.rs)")
    command -v c++ >/dev/null || lacks+=("a C++ compiler (Debian: g++)")
    [ -n "${LIBCLANG_PATH:-}" ] || [ "$(uname)" = Darwin ] ||
        [ -n "$(find /usr/lib* /usr/local/lib -maxdepth 3 -name 'libclang[.-]*so*' ! -name 'libclang-cpp*' 2>/dev/null)" ] ||
        lacks+=("libclang (Debian: libclang-dev)")
    [ -d "$(rustc --print target-libdir --target wasm32-unknown-unknown 2>/dev/null)" ] ||
        rustup target add wasm32-unknown-unknown >&2 ||
        lacks+=("the wasm target (rustup target add wasm32-unknown-unknown)")
    [ ${#lacks[@]} -eq 0 ] ||
        fail "$(printf 'install micromamba, which brings everything, or else:'; printf '\n  - %s' "${lacks[@]}")"
}

# ring and zstd are partly C, and of C compilers only clang builds for a browser.
use_wasm_clang() {
    local bin=
    if [ -n "$conda" ]; then
        conda_env clang clang llvm-tools
        bin=$cache/clang/bin/
    fi
    export CC_wasm32_unknown_unknown=${CC_wasm32_unknown_unknown:-${bin}clang}
    export AR_wasm32_unknown_unknown=${AR_wasm32_unknown_unknown:-${bin}llvm-ar}
    hash "$CC_wasm32_unknown_unknown" "$AR_wasm32_unknown_unknown" 2>/dev/null ||
        fail "install micromamba, or else clang and llvm-ar (Debian: clang, llvm)"
}

# build_plugins FOLDER [PLUGIN]...: the first-party plugins and those named, with the command in FOLDER.
build_plugins() {
    local plugin
    for plugin in plugins/guests "${@:2}"; do
        CARGO_TARGET_DIR=$target/guests "$target/$1/foreshore" plugin build "$plugin" --out "$target/plugins" >&2
    done
}

# lay_out_python FOLDER: the Python package, as a wheel would have it.
lay_out_python() {
    export PYTHONPATH=$target/$1/python PYTHONDONTWRITEBYTECODE=1
    rm -rf "$PYTHONPATH" && mkdir "$PYTHONPATH" && cp -R sdk/python/foreshore "$PYTHONPATH"
    ln "$(compgen -G "$target/$1/libforeshore_native.[sd][oy]*")" "$PYTHONPATH/foreshore/_native.abi3.so"
}

# The JavaScript package's compiler and linter.
use_js_tools() {
    use_interpreters
    npm_link js sdk/js
    js_tools=$cache/js/node_modules/.bin
}

# lay_out_js FOLDER: builds the JavaScript package in place, with the native module in FOLDER.
lay_out_js() {
    use_js_tools
    "$js_tools/tsc" --project sdk/js >&2
    install "$(compgen -G "$target/$1/libforeshore_node.[sd][oy]*")" \
        "sdk/js/dist/foreshore.$(node -p 'process.platform + "-" + process.arch').node"
}

# browser_cargo PROFILE COMMAND [OPTION]...: runs cargo on the browser's module.
browser_cargo() {
    local flags=-Ctarget-feature=+simd128
    # To optimise the dependencies takes longer than it saves a browser's tests.
    [ "$1" != dev ] || flags+=" -Copt-level=0"
    use_wasm_clang
    CARGO_TARGET_WASM32_UNKNOWN_UNKNOWN_RUSTFLAGS=$flags \
        cargo "$2" --profile "$1" --locked --target wasm32-unknown-unknown --package foreshore-browser "${@:3}"
}

# lay_out_wasm debug | browser: adds the browser's module to the JavaScript package. The first shares the
# tests' build scripts and macros. The second is small and fast, and takes long to build.
lay_out_wasm() {
    local built=$target/wasm32-unknown-unknown/$1 module=sdk/js/dist/browser/module
    # The default stack is half of a native thread's.
    browser_cargo "${1/debug/dev}" rustc -- -Clink-arg=-zstack-size=4194304
    cargo build --quiet --locked --manifest-path sdk/js/bindgen/Cargo.toml --target-dir "$cache/bindgen"
    if [ ! "$built/module" -nt "$built/foreshore_browser.wasm" ]; then
        rm -rf "$built"/module{,.new}
        "$cache/bindgen/debug/foreshore-bindgen" "$1" "$built/foreshore_browser.wasm" "$built/module.new"
        if [ "$1" = browser ]; then
            if [ -n "$conda" ]; then conda_env binaryen binaryen; fi
            # Sorting puts similar functions side by side, where gzip's small window finds them.
            PATH=$cache/binaryen/bin:$PATH wasm-opt -Os --reorder-functions-by-name \
                "$built/module.new/foreshore_bg.wasm" -o "$built/module.new/foreshore_bg.wasm" >&2
        fi
        mv "$built"/module{.new,}
    fi
    rm -rf "$module" && mkdir -p "${module%/*}" && cp -R "$built/module" "$module"
}

# What drives a browser, serves it an application, and is measured against it.
use_browser_tools() {
    use_interpreters
    npm_link browser tests/browser
}

# The packages of the shop example and of its identity provider. `foreshore` is this checkout's.
use_shop_packages() {
    npm_link identity-provider examples/identity-provider
    npm_link shop examples/shop
    ln -sfn "$PWD/sdk/js" examples/shop/node_modules/foreshore
}

# Always the whole workspace: another selection would unify features anew and rebuild wasmtime.
cargo_build() { cargo build --workspace --locked "$@"; }

# build_debug [PLUGIN]...: with the examples, the features are those that the tests will need.
build_debug() {
    cargo_build --bins --lib --examples
    build_plugins debug "$@"
    lay_out_python debug
}

# build_release [CARGO'S TARGET OPTIONS]...: the command, and no more than is asked, since each link takes minutes.
build_release() {
    cargo_build --release --bin foreshore "$@"
    build_plugins release
}

# The packages and the examples in other languages need Python, with venv, and Node.js.
use_interpreters() {
    python3 -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null &&
        command -v npm >/dev/null &&
        node -e 'process.exit(process.features.require_module ? 0 : 1)' && return
    [ -n "$conda" ] || fail "install micromamba, or else Python 3.11 with venv and Node.js 20.19 with npm, or later ones"
    conda_env interpreters python nodejs
    export PATH=$cache/interpreters/bin:$PATH
}

# python_env NAME REQUIREMENTS [INCLUDED...]: makes the environment unless it holds just those.
python_env() {
    local dir=$cache/$1
    cat "${@:2}" | cmp -s - "$dir/requirements.txt" && return
    python3 -m venv --clear "$dir"
    "$dir/bin/pip" install --quiet -r "$2"
    cat "${@:2}" >"$dir/requirements.txt"
}

# npm_env NAME FOLDER: installs the packages that FOLDER pins, unless they are there already.
npm_env() {
    local dir=$cache/$1
    # An `npm ci` in FOLDER empties what `npm_link` has linked there.
    cmp -s "$2/package-lock.json" "$dir/installed" && [ -e "$dir/node_modules/.package-lock.json" ] && return
    rm -rf "$dir" && mkdir -p "$dir" && cp "$2"/{package.json,package-lock.json,.npmrc} "$dir"
    (cd "$dir" && npm ci --ignore-scripts --no-audit --no-fund --loglevel=error) >&2
    cp "$2/package-lock.json" "$dir/installed"
}

# npm_link NAME FOLDER: as npm_env, and links the packages into FOLDER unless it has its own.
npm_link() {
    npm_env "$@"
    [ -d "$2/node_modules" ] && [ ! -L "$2/node_modules" ] || ln -sfn "$cache/$1/node_modules" "$2/node_modules"
}

use_python_tools() {
    use_interpreters
    python_env python tests/python/requirements.txt examples/{protocol-client,semantic-search}/requirements.txt
    python_tools=$cache/python/bin
}

# test_python [FILTER]
test_python() {
    use_python_tools
    export PATH=$target/debug:$PATH:$cache/promtool/bin:$cache/nginx/bin:/usr/sbin
    command -v nginx >/dev/null || unpack_debian nginx nginx || echo "x: there is no nginx" >&2
    command -v promtool >/dev/null || unpack_debian prometheus promtool || echo "x: there is no promtool" >&2
    npm_env identity-provider examples/identity-provider
    export FORESHORE_PROVIDER_MODULES=$cache/identity-provider/node_modules
    # Code 5 is for a filter that matches no test.
    "$python_tools/pytest" --quiet ${1:+-k "${1//::/ and }"} ||
        { [ $? = 5 ] && [ -n "${1:-}" ]; }
}

# test_js [FILTER]
test_js() {
    lay_out_js debug
    PATH=$target/debug:$PATH node --test --test-timeout=600000 ${1:+--test-name-pattern="$1"} sdk/js/test/*.test.js
}

# test_browser [FILTER]
test_browser() {
    lay_out_js debug
    lay_out_wasm debug
    use_browser_tools
    use_shop_packages
    PATH=$target/debug:$PATH node --test --test-concurrency=2 --test-timeout=600000 ${1:+--test-name-pattern="$1"} tests/browser/*.test.js
}

# The clients of etcd and PostgreSQL need Go 1.23. Fails where that is not to be had.
use_recent_go() {
    go env GOVERSION 2>/dev/null | awk -F '[^0-9]+' '{ recent = $3 >= 23 } END { exit !recent }' && return
    [ -n "$conda" ] || return
    conda_env go go-nocgo
    export PATH=$cache/go/bin:$PATH
}

peer_load() { (cd tests/peers/load && CGO_ENABLED=0 GOFLAGS=-buildvcs=false go "$@"); }

# unpack_debian PACKAGE PROGRAM: for a server that conda-forge lacks. To install it would start it.
unpack_debian() (
    local dir=$cache/$2 packages package libraries program
    read -ra packages <<<"$(apt-get --simulate --no-install-recommends install "$1" | awk '/^Inst/ { printf "%s ", $2 }')"
    [ ${#packages[@]} -gt 0 ] && mkdir -p "$dir/bin" && cd "$dir" && apt-get -qq download "${packages[@]}" || return
    for package in *.deb; do dpkg --extract "$package" . || return; done
    libraries=$(printf '%s:' "$dir"/usr/lib/*-linux-*)
    program=$(compgen -G "$dir/usr/*bin/$2") || return
    printf '#!/usr/bin/env bash\nLD_LIBRARY_PATH=%q exec %q "$@"\n' "${libraries%:}" "$program" >"bin/$2"
    chmod +x "bin/$2"
)

# The servers that the benchmarks start, and what draws the figures. A missing peer is left out.
use_peers() {
    local shared=$cache
    # For root, PostgreSQL runs as another user, who cannot enter root's home.
    [ "$EUID" != 0 ] || shared=/var/cache/foreshore
    if [ -n "$conda" ]; then
        conda_env peers 'valkey-server>=9.1' etcd
        cache=$shared conda_env postgres postgresql pgvector
    fi
    use_interpreters
    python_env plots tests/peers/requirements-plots.txt
    export FORESHORE_PLOTS_PYTHON=$cache/plots/bin/python
    export PATH=$target/peers:$cache/peers/bin:$shared/postgres/bin:$PATH:$cache/memcached/bin
    if use_recent_go; then peer_load build -o "$target/peers/peer-load" .; fi
    command -v memcached >/dev/null || unpack_debian memcached memcached || echo "x: install memcached to measure against it" >&2
}

# The search benchmarks' corpora and peers.
use_search_peers() {
    python_env search-peers tests/peers/requirements.txt
    export FORESHORE_PEERS_PYTHON=$cache/search-peers/bin/python FORESHORE_CORPORA=$cache/corpora
}

# better-sqlite3, whose own script builds its native module.
use_node_peers() {
    npm_env node-peers tests/peers/node
    export FORESHORE_NODE_PEERS=$cache/node-peers
    [ -e "$FORESHORE_NODE_PEERS/node_modules/better-sqlite3/build/Release/better_sqlite3.node" ] ||
        (cd "$FORESHORE_NODE_PEERS/node_modules/better-sqlite3" && npm run --silent install) >&2
}

# Prints the archive's path.
dist_archive() {
    cargo_build --profile dist --bin foreshore
    build_plugins dist
    if [ -n "$conda" ]; then conda_env patchelf patchelf; fi
    PATH=$PATH:$cache/patchelf/bin packaging/dist "$target"
}

# Prints the npm package's path. Its module is built alone, and so needs no RocksDB.
dist_npm() {
    local package
    cargo rustc --locked --profile dist --package foreshore-node -- -C strip=symbols
    rm -rf sdk/js/dist
    lay_out_js dist
    lay_out_wasm browser
    cp LICENSE sdk/js
    package=$(cd sdk/js && npm pack --silent --ignore-scripts --dry-run=false --json=false --pack-destination "$target/dist")
    echo "$target/dist/$package"
}

checker() { (cd tests/checker && GOFLAGS=-buildvcs=false go "$@"); }

# Builds the program that hands histories to Porcupine. Fails where there is no Go.
use_checker() {
    command -v go >/dev/null || return
    export FORESHORE_CHECKER=$target/checker
    checker build -o "$FORESHORE_CHECKER" . || fail "tests/checker does not build"
}

guests() { CARGO_TARGET_DIR=$target/guests cargo "$1" --manifest-path plugins/guests/Cargo.toml "${@:2}"; }

command=${1:-}
case $command in
build | test | pytest | jstest | browsertest | demo | shop | bench | dist | installs | simulate | plant | ordeal | fuzz | lint | fixtures | env) shift ;;
*) fail "usage: ./x build | test [FILTER] | pytest [FILTER] | jstest [FILTER] | browsertest [FILTER]
       ./x demo | shop | bench [--help] | lint | env COMMAND...
       ./x dist [archive | npm] | installs [WAY]... | fixtures NAME
       ./x simulate [--help] | plant [BUG]... | ordeal [--help] | fuzz SECONDS [TARGET]..." ;;
esac
if [ -n "$conda" ]; then use_conda; else use_rustup; fi
# The module needs no interpreter to build, since it keeps to the stable ABI.
export FORESHORE_PLUGINS=$target/plugins PYO3_NO_PYTHON=1

case $command in
build) build_release ;;
demo) build_release --bin demo && exec "$target/release/demo" ;;
shop)
    cargo_build --release --bin foreshore
    build_plugins release examples/shop/plugin
    use_js_tools
    "$js_tools/tsc" --project sdk/js
    lay_out_wasm browser
    use_shop_packages
    PATH=$target/release:$PATH exec node examples/shop/start.js
    ;;
test)
    build_debug plugins/guests/probe{,-policy,-metric} examples/{shop,till}/plugin
    use_interpreters
    examples/build-components "$cache/tools" "$target/plugins"
    if [ -n "$conda" ]; then
        conda_env s3 seaweedfs
        export FORESHORE_SEAWEEDFS=$cache/s3/bin/weed
    fi
    if use_checker; then checker test .; fi
    # Tests of processes spend much of their time waiting.
    export RUST_TEST_THREADS=${RUST_TEST_THREADS:-$(($(getconf _NPROCESSORS_ONLN) + 1))}
    cargo test --workspace --locked --no-fail-fast -- "$@"
    guests test --workspace --locked --release -- "$@"
    # So do Python's, which leaves a processor to build the browser's module.
    (renice 19 -p "$BASHPID" >/dev/null; lay_out_wasm debug) &
    test_python "$@"
    wait $!
    test_js "$@"
    test_browser "$@"
    [ -n "${FORESHORE_CHECKER:-}" ] || skip "the check of serial histories needs Go"
    ;;
pytest) build_debug examples/till/plugin && test_python "$@" ;;
jstest)
    build_debug
    test_js "$@"
    ;;
browsertest)
    build_debug plugins/guests/probe examples/shop/plugin
    use_interpreters
    examples/build-components "$cache/tools" "$target/plugins"
    test_browser "$@"
    ;;
dist)
    case ${1:-} in
    archive) dist_archive ;;
    npm) dist_npm ;;
    "") dist_npm >&2; dist_archive ;;
    *) fail "usage: ./x dist [archive | npm]" ;;
    esac
    ;;
installs)
    use_browser_tools
    exec packaging/try-installs "$target" "$@"
    ;;
bench)
    build_release --bin bench
    build_plugins release plugins/guests/probe
    use_peers
    names=
    for word; do [[ $word = -* && $word != -h && $word != --help ]] || names+=" $word"; done
    case $names in "" | *search* | *python*) use_search_peers ;; esac
    case $names in "" | *python*) cargo_build --release --lib && lay_out_python release ;; esac
    case $names in "" | *node*) cargo_build --release --lib; lay_out_js release; use_node_peers ;; esac
    case $names in "" | *browser*) use_js_tools; "$js_tools/tsc" --project sdk/js; lay_out_wasm browser; use_browser_tools ;; esac
    exec "$target/release/bench" "$@"
    ;;
simulate) build_release --bin simulate && exec "$target/release/simulate" "$@" ;;
ordeal)
    use_checker || fail "install Go, for the check of serial histories"
    build_debug plugins/guests/probe
    exec "$target/debug/ordeal" "$@"
    ;;
fuzz) exec fuzz/run "$@" ;;
plant) build_debug && exec tests/simulation/plant "$cache/planted" "$target" "$@" ;;
lint)
    cargo fmt --all --check
    guests fmt --all --check
    cargo fmt --manifest-path fuzz/Cargo.toml --check
    cargo fmt --manifest-path tests/bench/embedder/Cargo.toml --check
    cargo fmt --manifest-path sdk/js/bindgen/Cargo.toml --check
    cargo clippy --workspace --locked --all-targets -- -D warnings
    # What a browser will run must not come to need an operating system.
    CLIPPY_CONF_DIR=$PWD/common/runtime/browser-lints browser_cargo dev clippy -- -D warnings
    guests clippy --workspace --locked --release --all-targets -- -D warnings
    guests clippy --workspace --locked --release --target wasm32-unknown-unknown -- -D warnings
    if [ -n "$conda" ]; then conda_env linters shellcheck; fi
    PATH=$PATH:$cache/linters/bin shellcheck x .ci/run examples/build-components fuzz/run packaging/{dist,try-installs} tests/simulation/plant
    if command -v go >/dev/null; then
        checker vet .
        ! gofmt -l tests/checker tests/peers | grep . || fail "run gofmt on those files"
        if use_recent_go; then peer_load vet .; else skip "vetting tests/peers needs Go 1.23"; fi
    else
        skip "vetting the Go programs needs Go"
    fi
    tests/simulation/plant --check
    RUSTDOCFLAGS=-Dwarnings cargo doc --workspace --locked --no-deps --lib
    use_python_tools
    examples/build-components --lint "$cache/tools"
    "$python_tools/ruff" format --no-cache --check
    "$python_tools/ruff" check --no-cache
    "$python_tools/mypy" --cache-dir "$target/mypy"
    use_js_tools
    "$js_tools/tsc" --project sdk/js
    "$js_tools/tsc" --project sdk/js/test/types
    use_shop_packages
    "$js_tools/tsc" --project examples/shop
    "$js_tools/eslint" --config sdk/js/eslint.config.js --max-warnings 0 .
    ;;
fixtures) build_debug && exec "$target/debug/fixtures" "tests/fixtures/${1:?name the release}.tar.gz" ;;
env) exec "$@" ;;
esac
