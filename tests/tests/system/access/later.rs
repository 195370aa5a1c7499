//! The attempts for what the core does later: delayed tasks and sinks.

use std::time::Duration;

use foreshore::admin::Admin;
use foreshore::{Call, Delay, Mode, NewSink, Put, RequestId, Scope, Task};
use foreshore_protocol::Request;
use futures::TryStreamExt;

use super::attempts::{Attempt, Cell, says};
use super::stage::Region;

pub const NEVER: Duration = Duration::from_hours(24);

impl Cell<'_> {
    fn delay(task: impl Into<Task>, after: Duration) -> Request {
        Request::Delay { task: Box::new(task.into()), delay: Delay::after(after) }
    }

    pub async fn delay_a_put(&self, region: Region) -> Attempt {
        self.commits(Self::delay(self.new_item(region, Mode::Serial), Duration::ZERO))
    }

    pub async fn delay_a_call(&self, region: Region) -> Attempt {
        says(
            Self::delay(Call::new(region.plugin(), "context", "null"), Duration::ZERO),
            "scheduled",
        )
    }

    /// The stage has delayed a canary of each region, in the administrator's name.
    pub async fn delayed(&self) -> Attempt {
        let sees_all = self.entry_point.is_a_core() && "oca".contains(self.holder);
        let shown = if sees_all { Region::Far.canary("value") } else { "tasks".into() };
        says(Request::Delayed { failed: false, resume: None }, shown)
    }

    pub async fn cancel_anothers_task(&self) -> Attempt {
        let owner = self.stage.cluster().core.db().await;
        let put = Put::new("stock", self.name(), "1");
        self.prepare(owner.delay(put.clone(), Delay::after(NEVER))).await;
        let all: Vec<_> = owner.delayed().try_collect().await.unwrap();
        let id = all.iter().find(|it| it.task == put.clone().into()).unwrap().id;
        says(Request::CancelDelayed { id, request: None }, "count")
    }

    /// Its scope never changes, so it never posts.
    fn quiet_sink(&self) -> NewSink {
        NewSink::new(self.name(), Scope::new("stock", "nothing/"), "http://127.0.0.1:9/")
    }

    async fn old_sink(&self) -> String {
        self.prepare(self.stage.cluster().admin.create_sink(self.quiet_sink())).await;
        self.name()
    }

    pub async fn create_sink(&self) -> Attempt {
        let key = Region::Far.canary("config").repeat(2).into();
        self.change(Admin::CreateSink { sink: self.quiet_sink(), key })
    }

    pub async fn replay_sink(&self) -> Attempt {
        self.change(Admin::ReplaySink { name: self.old_sink().await })
    }

    pub async fn discard_dead_letters(&self) -> Attempt {
        let change = Admin::DiscardDeadLetters { name: self.old_sink().await }.into();
        says(Request::Admin { change, request: RequestId::Named(self.name()) }, "position")
    }

    pub async fn drop_sink(&self) -> Attempt {
        self.change(Admin::DropSink { name: self.old_sink().await })
    }

    pub async fn activate(&self) -> Attempt {
        // This cluster was never restored, so nothing changes.
        says(self.change(Admin::Activate).request, "position")
    }

    pub async fn sinks(&self) -> Attempt {
        says(Request::Sinks, self.old_sink().await)
    }

    /// No item fits this schema, so the reply names those of the namespace.
    pub async fn check_schema(&self) -> Attempt {
        let schema = Some("false".parse().unwrap());
        says(Request::CheckSchema { ns: "notes".into(), schema, resume: None }, "violations")
    }

    pub async fn dead_letters(&self) -> Attempt {
        says(Request::DeadLetters { sink: self.old_sink().await, from: 0 }, "dead_letters")
    }
}
