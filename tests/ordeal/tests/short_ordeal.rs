//! One round of the ordeal.

use std::time::Duration;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_round_of_faults_breaks_no_guarantee() {
    match foreshore_ordeal::run(1, Duration::from_secs(18)).await {
        Ok(tally) => println!("{tally}"),
        Err(failure) => panic!("{failure}"),
    }
}
