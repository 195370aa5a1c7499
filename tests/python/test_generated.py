"""Generated files are committed, so they must match their sources."""

import runpy

from nodes import ROOT

from foreshore import _native, _options


def test_the_blocking_api_is_what_the_asyncio_one_generates():
    generator = runpy.run_path(str(ROOT / "sdk/python/generate_blocking.py"))
    committed = generator["TARGET"].read_text("utf-8")
    assert committed == generator["generate"](), "run sdk/python/generate_blocking.py"


def test_the_typed_keywords_are_the_options_that_are_declared():
    typed = {
        "scan": _options.ScanOptions,
        "aggregate": _options.AggregateOptions,
        "events": _options.EventOptions,
        "search": _options.SearchOptions,
        "watch": _options.WatchOptions,
        "write": _options.WriteOptions,
        "patch": _options.PatchOptions,
        "delay": _options.When,
        "alter_namespace": _options.Rules,
        "create_index": _options.IndexOptions,
        "create_sink": _options.SinkOptions,
        "invite": _options.InviteOptions,
        "create_token": _options.TokenOptions,
        "replace_token": _options.ReplaceTokenOptions,
        "set_grant": _options.MemberGrantOptions,
        "add_issuer": _options.IssuerOptions,
        "set_shared_grant": _options.GrantOptions,
    }
    declared = _native.option_kinds()
    for method, keywords in typed.items():
        assert set(keywords.__annotations__) == set(declared[method]), method
    assert set(_options.PutOptions.__annotations__) - {"vector"} == set(declared["put"])
    ranges = {"start", "stop", "all"}
    assert set(_options.DeleteOptions.__annotations__) | ranges == set(declared["delete"])
    assert set(_options.MemberListOptions.__annotations__) | {"resume"} == set(declared["members"])
    assert set(declared["call"]) == {"request_id", "queue"}
