//! The attempts at reading.

use bytes::Bytes;
use foreshore::catalog::PLUGIN_NAMESPACE;
use foreshore::feed::CopyPlan;
use foreshore::{
    Aggregate, FilteredScope, FilteredScopes, Get, Interval, Mode, Query, Scope, Scopes, Search,
    Start, Statistic, Watch,
};
use foreshore_protocol::{ChunkId, Reply, Request};

use super::attempts::{
    Attempt, Cell, as_the_admin, canary_record, everything, follow, says, shows_the_value,
};
use super::stage::{EntryPoint, Region, UPLOAD, VECTOR};

fn any_value_in(region: Region) -> FilteredScopes {
    [FilteredScope::new(region.scope(Mode::Serial), "$ exists")].into_iter().collect()
}

impl Cell<'_> {
    pub async fn get(&self, region: Region) -> Attempt {
        let (ns, id) = canary_record(region);
        shows_the_value(Request::Get(Get { ns, id, key: Bytes::new() }), region)
    }

    pub async fn get_a_component(&self) -> Attempt {
        let (ns, id) = (PLUGIN_NAMESPACE.into(), "probe/".into());
        says(Request::Get(Get { ns, id, key: Bytes::new() }), "item")
    }

    pub async fn get_as_the_admin(&self, region: Region) -> Attempt {
        as_the_admin(self.get(region).await)
    }

    pub async fn scan(&self, region: Region) -> Attempt {
        shows_the_value(Request::Query(Query::scope(region.scope(Mode::Serial)).into()), region)
    }

    pub async fn snapshot(&self, region: Region) -> Attempt {
        shows_the_value(Request::Snapshot(Query::scope(region.scope(Mode::Serial)).into()), region)
    }

    pub async fn live(&self, region: Region) -> Attempt {
        shows_the_value(Request::Live(Query::scope(region.scope(Mode::Serial)).into()), region)
    }

    pub async fn scan_by_an_index(&self, region: Region) -> Attempt {
        let query =
            Query::scope(region.scope(Mode::Timestamp)).filter("$ > 'canary'".parse().unwrap());
        shows_the_value(Request::Query(query.into()), region)
    }

    pub async fn read_events(&self, region: Region) -> Attempt {
        let (ns, series) = region.record(Mode::Timestamp, "series");
        shows_the_value(
            Request::Query(Query::events(ns, series, Interval::default()).into()),
            region,
        )
    }

    pub async fn aggregate(&self, region: Region) -> Attempt {
        let query = Query::scope(region.scope(Mode::Timestamp));
        match region {
            // It holds bytes, which can only be counted.
            Region::Far => says(
                Request::Aggregate(Aggregate::new(query, Statistic::Count, None).into()),
                "matched",
            ),
            _ => shows_the_value(
                Request::Aggregate(Aggregate::new(query, Statistic::Distinct, None).into()),
                region,
            ),
        }
    }

    pub async fn scan_a_whole_namespace(&self) -> Attempt {
        shows_the_value(Request::Query(Query::scope(Scope::new("stock", "")).into()), Region::Near)
    }

    pub async fn scan_on_from_a_token_of(&self, region: Region) -> Attempt {
        let first = Query::scope(region.scope(Mode::Serial)).limit(1);
        let token = self.stage.cluster().admin.page(first).await.unwrap().next.unwrap();
        let query = Query::scope(Region::Ours.scope(Mode::Serial)).resume(token);
        says(Request::Query(query.into()), "page")
    }

    pub async fn search(&self, region: Region) -> Attempt {
        let search = Search::new(region.scope(Mode::Serial), &VECTOR);
        shows_the_value(Request::Search(search.into()), region)
    }

    pub async fn search_a_whole_namespace(&self) -> Attempt {
        let search = Search::new(Scope::new("stock", ""), &VECTOR);
        shows_the_value(Request::Search(search.into()), Region::Ours)
    }

    pub async fn get_chunk(&self, region: Region) -> Attempt {
        let (ns, id) = canary_record(region);
        shows_the_value(Request::GetChunk(ChunkId { ns, id, upload: UPLOAD, index: 0 }), region)
    }

    pub async fn watch(&self, region: Region, start: Start) -> Attempt {
        let watch = Watch::new(region.scope(Mode::Serial)).start(start).with_previous().finite();
        shows_the_value(Request::Watch(watch.into()), region)
    }

    pub async fn watch_everything(&self) -> Attempt {
        let watch = Watch::new(Scope::all()).start(Start::Oldest).with_previous().finite();
        let value = Region::Ours.canary("value");
        self.lists(Request::Watch(watch.into()), &value, |grant| !grant.read.is_empty())
    }

    pub async fn follow_from_nothing(&self) -> Attempt {
        follow(None, None)
    }

    pub async fn follow_the_log_claiming_everything(&self) -> Attempt {
        follow(Some((self.stage.beginning, everything())), None)
    }

    pub async fn resume_a_copy_of_everything(&self) -> Attempt {
        let (target, kept_members) = (everything(), everything().members);
        let plan = CopyPlan { target, kept_members, cursor: Bytes::new(), ..CopyPlan::default() };
        follow(None, Some((self.stage.beginning, plan)))
    }

    pub async fn survey(&self, region: Region) -> Attempt {
        let scopes = vec![region.scope(Mode::Serial)].into();
        says(Request::RangeDigests { scopes, from: Bytes::new() }, region.canary("id"))
    }

    pub async fn rows(&self, region: Region) -> Attempt {
        let survey = self.stage.ask(EntryPoint::Relay, self.survey(region).await.request).await;
        let Reply::RangeDigests(survey) = survey else { panic!("{survey:?}") };
        shows_the_value(Request::Rows(survey.summaries[0].range.clone()), region)
    }

    pub async fn filtered_survey(&self, region: Region) -> Attempt {
        let (scopes, filtered, from) = (Scopes::default(), any_value_in(region), Bytes::new());
        says(Request::FilteredDigests { scopes, filtered, from }, region.canary("id"))
    }

    pub async fn filtered_rows(&self, region: Region) -> Attempt {
        let request = self.filtered_survey(region).await.request;
        let survey = self.stage.ask(EntryPoint::Relay, request).await;
        let Reply::RangeDigests(survey) = survey else { panic!("{survey:?}") };
        let (filtered, range) = (any_value_in(region), survey.summaries[0].range.clone());
        shows_the_value(Request::FilteredRows { filtered, range }, region)
    }

    pub async fn rows_of_every_item(&self) -> Attempt {
        says(Request::Rows(Bytes::from_static(&[2])..Bytes::from_static(&[3])), "rows")
    }
}
