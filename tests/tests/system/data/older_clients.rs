//! What a client without the latest capabilities is sent.

use foreshore::{Index, Metric, TextIndex, VectorIndex};
use foreshore_net::{FrameReader, FrameWriter};
use foreshore_protocol::{Context, Reply, ReplyFrame, Request, RequestFrame};

use super::cluster;
use super::refusals::raw_connection;

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_knows_no_text_indexes_is_given_a_list_without_them() {
    let cluster = cluster().await;
    let (db, near) = (&cluster.admin, VectorIndex::new("near", 2, Metric::L2));
    db.create_vector_index("serial", near.clone()).await.unwrap();
    db.create_text_index("serial", TextIndex::new("words", ["$".parse().unwrap()])).await.unwrap();
    assert_eq!(db.indexes().await.unwrap().len(), 2);

    let connection = raw_connection(&cluster, "core").await;
    let (send, receive) = connection.open_bi().await.unwrap();
    let (mut writer, mut reader) = (FrameWriter::new(send, false), FrameReader::new(receive));
    let (context, request) = (Context::default(), Request::Indexes);
    writer.send(&RequestFrame { id: 1, timeout_ms: 60_000, context, request }).await.unwrap();
    let answer: ReplyFrame = reader.next().await.unwrap().unwrap();
    let Reply::Indexes(listed) = answer.reply else { panic!("{:?}", answer.reply) };
    assert_eq!(Vec::from_iter(listed.iter().map(|it| &it.index)), [&Index::Vector(near)]);
}
