//! Making every point reachable. Building leaves some with no way in, and those could never be found.

use crate::Bits;
use crate::graph::{DEGREE, NO_LINK, linked};

type Links = [[u32; DEGREE]];

/// A tree of links from the entry to every point reached so far. Its links are never given up.
struct Tree {
    reached: Bits,
    parents: Vec<u32>,
    /// It has no children yet, and so has a slot to spare.
    newest: u32,
}

impl Tree {
    fn grow(&mut self, links: &Links, parent: u32, from: u32) {
        let mut open = vec![(parent, from)];
        while let Some((parent, point)) = open.pop() {
            if self.reached.insert(point) {
                (self.parents[point as usize], self.newest) = (parent, point);
                open.extend(linked(&links[point as usize]).map(|link| (point, link)));
            }
        }
    }

    /// An empty slot of `host`, or else its farthest link that the tree can do without.
    fn spare_slot(&self, links: &Links, host: u32) -> Option<usize> {
        let slots = &links[host as usize];
        let empty = slots.iter().position(|link| *link == NO_LINK);
        empty.or_else(|| slots.iter().rposition(|link| self.parents[*link as usize] != host))
    }
}

/// Links each point that `entry` does not lead to from the nearest neighbour that it does.
pub(crate) fn link_stragglers(links: &mut Links, entry: u32) {
    let count = links.len() as u32;
    let mut tree =
        Tree { reached: Bits::new(count), parents: vec![NO_LINK; links.len()], newest: entry };
    tree.grow(links, NO_LINK, entry);
    // An island's points get a host from anywhere only once none of them has one nearby.
    for anywhere in [false, true] {
        for point in 0..count {
            if tree.reached.contains(point) {
                continue;
            }
            let near = linked(&links[point as usize]).filter(|host| tree.reached.contains(*host));
            let mut hosts = near.chain(anywhere.then_some(tree.newest));
            let found = hosts.find_map(|host| Some((host, tree.spare_slot(links, host)?)));
            drop(hosts);
            if let Some((host, slot)) = found {
                links[host as usize][slot] = point;
                tree.grow(links, host, point);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn islands_of_full_points_and_points_with_no_links_are_all_joined_up() {
        let clique = |first: u32, point: u32| {
            std::array::from_fn(|slot| first + (point + 1 + slot as u32) % 33)
        };
        let mut links: Vec<[u32; DEGREE]> =
            (0..99).map(|point| clique(point / 33 * 33, point)).collect();
        links.extend([[NO_LINK; DEGREE]; 100]);
        link_stragglers(&mut links, 40);

        let (mut reached, mut open) = (Bits::new(199), vec![40]);
        while let Some(point) = open.pop() {
            if reached.insert(point) {
                open.extend(linked(&links[point as usize]));
            }
        }
        assert_eq!(reached.count(), 199);
    }
}
