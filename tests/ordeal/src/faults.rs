//! Inflicting an episode's faults on the site, and healing them.

use std::time::Duration;

use foreshore_tests::{Conditions, Proxy};
use tokio::time::sleep;

use crate::record::{InjectedFault, Journal};
use crate::schedule::{Episode, Fault, FaultKind, Victim};
use crate::site::{Node, Site};

const NOISE: Conditions =
    Conditions { delay: Duration::from_millis(40), loss: 0.2, reorder: 0.2, bits_per_second: None };
const DUPLICATION: f64 = 0.2;

pub async fn inflict(site: &mut Site, episode: &Episode, journal: &Journal) -> Result<(), String> {
    let leader = site.cores.leader().await;
    let mut struck: Vec<(Fault, Vec<Node>, u64, u64)> = Vec::new();
    for fault in &episode.faults {
        sleep(fault.after).await;
        let is_spared = |node: &Node| struck.iter().all(|(_, nodes, ..)| !nodes.contains(node));
        let nodes = victims(fault.victim, leader, is_spared);
        let (at, disturbed_before) = (journal.now(), disturbed(site, &nodes));
        for node in &nodes {
            site.check_health(*node)?;
            strike(site, *node, fault.harm);
        }
        struck.push((*fault, nodes, at, disturbed_before));
    }
    sleep(episode.lasts).await;
    for (Fault { harm, victim, .. }, nodes, at, disturbed_before) in struck {
        for node in &nodes {
            match harm {
                FaultKind::Kill => site.process(*node).start(),
                FaultKind::Freeze => site.process(*node).resume(),
                FaultKind::Partition | FaultKind::LostReplies | FaultKind::Noise => {}
            }
        }
        let has_landed = match harm {
            FaultKind::Kill | FaultKind::Freeze => !nodes.is_empty(),
            _ => disturbed(site, &nodes) > disturbed_before,
        };
        if has_landed {
            let during = at..journal.now();
            journal.records().faults.push(InjectedFault { harm, victim, nodes, during });
        }
    }
    Node::all().flat_map(|node| site.lines(node)).for_each(Proxy::mend);
    Ok(())
}

/// A node suffers one fault at a time.
fn victims(victim: Victim, leader: usize, is_spared: impl Fn(&Node) -> bool) -> Vec<Node> {
    let from_leader = |distance| Node::Core((leader + distance) % Node::CORES.len());
    let (candidates, count) = match victim {
        Victim::Leader => (vec![from_leader(0)], 1),
        Victim::Follower => (vec![from_leader(1), from_leader(2)], 1),
        Victim::AllCores => (Node::CORES.into(), Node::CORES.len()),
        Victim::Relay => (vec![Node::Relay], 1),
        Victim::Shop => (vec![Node::Shop], 1),
        Victim::Depot => (vec![Node::Depot], 1),
    };
    candidates.into_iter().filter(is_spared).take(count).collect()
}

fn strike(site: &mut Site, node: Node, harm: FaultKind) {
    match harm {
        FaultKind::Kill => site.process(node).kill(),
        FaultKind::Freeze => site.process(node).pause(),
        FaultKind::Partition => {
            site.lines(node).iter().for_each(|line| line.partition(true));
            // A core's own proxy carries only what others ask of it.
            if let Node::Core(_) = node {
                for other in Node::CORES {
                    let is_its_own = site.process(node).sends_from();
                    site.lines(other)[0].shut_out(is_its_own);
                }
            }
        }
        FaultKind::LostReplies => site.lines(node).iter().for_each(|line| line.lose_replies(true)),
        FaultKind::Noise => {
            for line in site.lines(node) {
                line.set(NOISE);
                line.duplicate(DUPLICATION);
            }
        }
    }
}

fn disturbed(site: &Site, nodes: &[Node]) -> u64 {
    nodes.iter().flat_map(|node| site.lines(*node)).map(Proxy::disturbed).sum()
}
