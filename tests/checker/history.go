package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/anishathalye/porcupine"
)

const (
	acknowledged = "acknowledged"
	// Decided against the state: a condition did not hold, or an account held too little.
	refused = "refused"
	// The client was told that nothing happened.
	failed = "failed"
	// It may take effect at any time after it was sent, or never.
	unknown = "unknown"
)

// An operation is what one client asked, and what it was told.
type operation struct {
	History string `json:"history"`
	Client  string `json:"client"`
	Call    int64  `json:"call"`
	Return  int64  `json:"return"`
	Kind    string `json:"kind"`
	Outcome string `json:"outcome"`

	Value    int64 `json:"value"`
	Expected int64 `json:"expected"`

	From     int     `json:"from"`
	To       int     `json:"to"`
	Amount   int64   `json:"amount"`
	Balances []int64 `json:"balances"`
}

type history struct {
	name       string
	model      porcupine.Model
	operations []porcupine.Operation
}

var models = map[string]*porcupine.Model{
	"put": &register, "put_if": &register, "get": &register,
	"open": &bank, "transfer": &bank, "audit": &bank,
}

func (op operation) validate() error {
	isAccount := func(number int) bool { return number >= 0 && number < mostAccounts }
	switch {
	case models[op.Kind] == nil:
		return fmt.Errorf("there is no kind %q", op.Kind)
	case op.Outcome != acknowledged && op.Outcome != refused && op.Outcome != failed && op.Outcome != unknown:
		return fmt.Errorf("there is no outcome %q", op.Outcome)
	case op.Return < op.Call:
		return errors.New("it returns before its call")
	case !isAccount(op.From) || !isAccount(op.To) || len(op.Balances) > mostAccounts:
		return fmt.Errorf("a bank has at most %d accounts", mostAccounts)
	}
	return nil
}

// Leaving out a failed write is what holds it to its word: nothing else explains its effects.
func (op operation) saysNothing() bool {
	return op.Outcome == failed || op.Outcome == unknown && (op.Kind == "get" || op.Kind == "audit")
}

func readHistories(input io.Reader) ([]*history, error) {
	decoder := json.NewDecoder(input)
	decoder.DisallowUnknownFields()
	var all []*history
	named, modelOf, clients := map[string]*history{}, map[string]*porcupine.Model{}, map[string]int{}
	for line := 1; ; line++ {
		var op operation
		err := decoder.Decode(&op)
		if err == io.EOF {
			break
		}
		if err == nil {
			err = op.validate()
		}
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", line, err)
		}
		if op.saysNothing() {
			continue
		}
		if named[op.History] == nil {
			modelOf[op.History] = models[op.Kind]
			named[op.History] = &history{name: op.History, model: *models[op.Kind]}
			all = append(all, named[op.History])
		}
		if modelOf[op.History] != models[op.Kind] {
			return nil, fmt.Errorf("line %d: %s is both a register and a bank", line, op.History)
		}
		if _, known := clients[op.Client]; !known {
			clients[op.Client] = len(clients)
		}
		timed := porcupine.Operation{ClientId: clients[op.Client], Input: op, Call: op.Call, Return: op.Return}
		if op.Outcome == unknown {
			// Placed after everything else, it is as good as never applied.
			timed.Return = math.MaxInt64
		}
		named[op.History].operations = append(named[op.History].operations, timed)
	}
	if len(all) == 0 {
		return nil, errors.New("there is nothing to check")
	}
	return all, nil
}
