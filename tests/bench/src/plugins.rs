use foreshore_tests::{Cluster, plugin};

pub fn deploy(cluster: &Cluster, name: &str, flags: &[&str]) {
    let component = plugin(name).display().to_string();
    cluster.core.cli().ok(&[&["plugin", "deploy", name, &component], flags].concat());
}
