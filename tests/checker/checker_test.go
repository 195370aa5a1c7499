package main

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func put(value int64, outcome string) operation {
	return operation{Kind: "put", Value: value, Outcome: outcome}
}

func putIf(expected, value int64, outcome string) operation {
	return operation{Kind: "put_if", Expected: expected, Value: value, Outcome: outcome}
}

func get(value int64) operation {
	return operation{Kind: "get", Value: value, Outcome: acknowledged}
}

// From account 0 to account 1.
func transfer(amount int64, outcome string, balances ...int64) operation {
	return operation{Kind: "transfer", To: 1, Amount: amount, Outcome: outcome, Balances: balances}
}

func audit(balances ...int64) operation {
	return operation{Kind: "audit", Outcome: acknowledged, Balances: balances}
}

var open = operation{Kind: "open", Outcome: acknowledged, Balances: []int64{10, 10}}

// Stretches an operation over all those after it.
func slow(op operation) operation {
	op.Return = 1000
	return op
}

func in(history string, op operation) operation {
	op.History = history
	return op
}

func checkText(t *testing.T, text []byte, timeout time.Duration) (bool, string, error) {
	path := filepath.Join(t.TempDir(), "history.jsonl")
	if err := os.WriteFile(path, text, 0o600); err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	passed, err := checkFile(path, timeout, &out)
	return passed, out.String(), err
}

// Each operation returns before the next is called, unless it is slow.
func check(t *testing.T, timeout time.Duration, ops []operation) (bool, string) {
	var text bytes.Buffer
	for number, op := range ops {
		op.Call = int64(2 * number)
		op.Return += op.Call + 1
		if err := json.NewEncoder(&text).Encode(op); err != nil {
			t.Fatal(err)
		}
	}
	passed, said, err := checkText(t, text.Bytes(), timeout)
	if err != nil {
		t.Fatal(err)
	}
	return passed, said
}

func TestLinearizableHistoriesPass(t *testing.T) {
	for name, ops := range map[string][]operation{
		"one thing after another":       {get(0), putIf(0, 1, acknowledged), putIf(0, 2, refused), put(3, acknowledged), get(3)},
		"reads during a put":            {slow(put(1, acknowledged)), get(0), get(1)},
		"two registers":                 {in("a", put(1, acknowledged)), in("b", get(0)), in("a", get(1))},
		"unknown put, applied":          {put(1, unknown), get(1)},
		"unknown put, not applied":      {put(1, unknown), get(0)},
		"unknown put, late":             {put(1, unknown), put(2, acknowledged), get(2), get(1)},
		"failed put":                    {put(1, failed), get(0)},
		"failed get":                    {put(1, acknowledged), {Kind: "get", Outcome: failed}},
		"transfers":                     {open, transfer(7, acknowledged, 3, 17), transfer(7, refused), audit(3, 17)},
		"unknown transfer, applied":     {open, transfer(3, unknown), audit(7, 13)},
		"unknown transfer, not applied": {open, transfer(3, unknown), audit(10, 10)},
	} {
		if passed, said := check(t, time.Minute, ops); !passed {
			t.Errorf("%s: %s", name, said)
		}
	}
}

func TestAnomaliesAreCaught(t *testing.T) {
	for name, ops := range map[string][]operation{
		"stale read":                     {put(1, acknowledged), put(2, acknowledged), get(1)},
		"lost write":                     {put(1, acknowledged), get(0)},
		"read that goes back":            {slow(put(1, acknowledged)), get(1), get(0)},
		"two winners of one condition":   {slow(putIf(0, 1, acknowledged)), putIf(0, 2, acknowledged)},
		"condition refused wrongly":      {put(1, acknowledged), putIf(1, 2, refused)},
		"failed put, applied":            {put(1, failed), get(1)},
		"unknown put, applied twice":     {put(1, unknown), get(1), put(2, acknowledged), get(1)},
		"unknown put, seen before":       {get(1), put(1, unknown)},
		"unknown put past its condition": {put(1, acknowledged), putIf(0, 2, unknown), get(2)},
		"one bad register of two":        {in("a", get(1)), in("b", get(0))},
		"doubled transfer":               {open, transfer(3, acknowledged, 7, 13), audit(4, 16)},
		"doubled unknown transfer":       {open, transfer(3, unknown), audit(4, 16)},
		"lost transfer":                  {open, transfer(3, acknowledged, 7, 13), audit(10, 10)},
		"half a transfer":                {open, slow(transfer(3, acknowledged, 7, 13)), audit(7, 10)},
		"transfer from a stale balance":  {open, transfer(3, acknowledged, 7, 13), transfer(1, acknowledged, 9, 11)},
		"overdraft":                      {open, transfer(11, acknowledged, -1, 21)},
		"transfer refused wrongly":       {open, transfer(10, refused)},
	} {
		if passed, said := check(t, time.Minute, ops); passed || !strings.Contains(said, "not linearizable") {
			t.Errorf("%s: %s", name, said)
		}
	}
}

func TestRunningOutOfTimeIsNoPass(t *testing.T) {
	// Every subset of the puts has to be tried before the read is known to be impossible.
	var ops []operation
	for value := int64(1); value <= 60; value++ {
		ops = append(ops, put(value, unknown))
	}
	passed, said := check(t, 20*time.Millisecond, append(ops, get(-1)))
	if passed || !strings.Contains(said, "undecided") {
		t.Error(said)
	}
}

func TestBadInputIsAnError(t *testing.T) {
	for cause, text := range map[string]string{
		"nothing to check": `{"kind":"put","outcome":"failed"}`,
		"no kind":          `{"kind":"swap","outcome":"refused"}`,
		"no outcome":       `{"kind":"put","outcome":"ok"}`,
		"unknown field":    `{"kind":"put","outcome":"unknown","val":1}`,
		"before its call":  `{"kind":"put","outcome":"unknown","call":1}`,
		"8 accounts":       `{"kind":"transfer","outcome":"unknown","to":8}`,
		"both a register":  `{"kind":"put","outcome":"unknown"} {"kind":"transfer","outcome":"unknown"}`,
		"unexpected EOF":   `{"kind":"put","outcome":"unknown"} {"kind"`,
	} {
		if _, _, err := checkText(t, []byte(text), time.Minute); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: %v", cause, err)
		}
	}
}
