//! The attempts at writing and calling.

use std::time::SystemTime;

use foreshore::catalog::PLUGIN_NAMESPACE;
use foreshore::{
    Append, Call, CallOrigin, Delete, DeleteRange, LargeValue, Mode, Put, QueuedCall, UploadId,
    Value, Write,
};
use foreshore_protocol::{ChunkId, Delivery, Request, Work};
use serde_json::json;

use super::attempts::{
    ABC_DIGEST, Attempt, Cell, as_the_admin, canary_record, says, shows_the_value, then,
};
use super::stage::{EntryPoint, Region};

impl Cell<'_> {
    pub fn new_item(&self, region: Region, mode: Mode) -> Put {
        let (ns, id) = region.record(mode, &self.name());
        Put::new(ns, id, "1")
    }

    pub fn write(&self, write: impl Into<Write>) -> Attempt {
        self.commits(Request::Write(write.into()))
    }

    pub async fn put(&self, region: Region, mode: Mode) -> Attempt {
        self.write(self.new_item(region, mode))
    }

    pub fn event(&self, region: Region) -> Write {
        let (ns, series) = region.record(Mode::Timestamp, &self.name());
        Append::new(ns, series, (SystemTime::now().into(), "id"), "1").unwrap().into()
    }

    pub async fn append(&self, region: Region) -> Attempt {
        self.write(self.event(region))
    }

    pub async fn append_buffered(&self, region: Region) -> Attempt {
        self.write(self.event(region).buffered())
    }

    pub async fn put_ours_and_near(&self, mode: Mode) -> Attempt {
        self.write(Write::from_iter([Region::Ours, Region::Near].map(|it| self.new_item(it, mode))))
    }

    pub async fn put_independently(&self, region: Region) -> Attempt {
        self.write(Write::from(self.new_item(region, Mode::Timestamp)).independent())
    }

    pub async fn put_as_the_admin(&self, region: Region) -> Attempt {
        as_the_admin(self.put(region, Mode::Timestamp).await)
    }

    pub async fn old_record(&self, region: Region) -> (String, String) {
        let put = Request::Write(self.new_item(region, Mode::Serial).into());
        self.prepare(self.stage.ask(EntryPoint::Leader, put)).await;
        region.record(Mode::Serial, &self.name())
    }

    pub async fn delete(&self, region: Region) -> Attempt {
        let (ns, id) = self.old_record(region).await;
        self.write(Delete::new(ns, id))
    }

    pub async fn delete_record(&self, region: Region) -> Attempt {
        let (ns, id) = self.old_record(region).await;
        self.write(DeleteRange::record(ns, id))
    }

    pub fn chunk(&self, (ns, id): (String, String)) -> ChunkId {
        ChunkId { ns, id, upload: UploadId(self.number), index: 0 }
    }

    pub async fn put_chunk(&self, region: Region) -> Attempt {
        let chunk = self.chunk(region.record(Mode::Serial, &self.name()));
        let put = Request::PutChunk { chunk: chunk.clone(), bytes: "abc".into() };
        then(put, EntryPoint::Leader, Request::GetChunk(chunk), "abc")
    }

    pub async fn put_chunk_of_a_component(&self) -> Attempt {
        let chunk = self.chunk((PLUGIN_NAMESPACE.into(), self.name() + "/"));
        says(Request::PutChunk { chunk, bytes: "abc".into() }, "position")
    }

    pub async fn seal(&self, region: Region) -> Attempt {
        self.prepare(self.stage.ask(EntryPoint::Leader, self.put_chunk(region).await.request))
            .await;
        let value = LargeValue { upload: UploadId(self.number), len: 3, digest: ABC_DIGEST.into() };
        let put = Put { value: Value::Large(value.clone()), ..self.new_item(region, Mode::Serial) };
        let seal = Request::FinishUpload { ns: put.ns.clone(), id: put.id.clone(), value };
        then(seal, EntryPoint::Leader, Request::Write(put.into()), "applied")
    }

    pub fn delivery(&self, via: Vec<String>, work: Work) -> Attempt {
        let delivery = Delivery { via, incarnations: Default::default(), work };
        self.commits(Request::Deliver(vec![delivery]))
    }

    pub async fn deliver(&self, region: Region) -> Attempt {
        self.delivery(Vec::new(), Work::Write(self.new_item(region, Mode::Timestamp).into()))
    }

    pub async fn deliver_as_the_admin(&self, region: Region) -> Attempt {
        let write = self.new_item(region, Mode::Timestamp).into();
        self.delivery(vec!["admin".into()], Work::Write(write))
    }

    pub fn writing_call(&self, plugin: &str, region: Region) -> Call {
        let (ns, id) = region.record(Mode::Serial, &self.name());
        Call::new(plugin, "put", json!({"ns": ns, "id": id, "value": 1}).to_string())
    }

    pub async fn deliver_a_call(&self, region: Region) -> Attempt {
        let plugins = self.stage.cluster().admin.plugins().await.unwrap();
        let hash = plugins.into_iter().find(|it| it.name == region.plugin()).unwrap().hash;
        let origin = CallOrigin::new(SystemTime::now().into(), hash, self.number);
        let call = self.writing_call(&region.plugin(), Region::Ours);
        self.delivery(Vec::new(), Work::Call(QueuedCall { call, origin }))
    }

    pub async fn call(&self, region: Region) -> Attempt {
        says(Request::Call(Call::new(region.plugin(), "context", "null")), region.canary("config"))
    }

    pub async fn call_to_read(&self, region: Region) -> Attempt {
        let (ns, id) = canary_record(region);
        let call = Call::new("probe", "get", json!({"ns": ns, "id": id}).to_string());
        shows_the_value(Request::Call(call), region)
    }

    pub async fn call_to_write(&self, region: Region) -> Attempt {
        self.commits(Request::Call(self.writing_call("probe", region)))
    }

    pub async fn queue_a_call_to_write(&self, region: Region) -> Attempt {
        self.commits(Request::Call(self.writing_call("probe", region).queued()))
    }

    pub async fn call_as_owner_to_write(&self, region: Region) -> Attempt {
        self.commits(Request::Call(self.writing_call("owner", region)))
    }
}
