package main

import (
	"fmt"

	"github.com/anishathalye/porcupine"
)

// A register holds 0 while it is absent. No value is written twice, so a value stands for its
// version in a condition.
var register = porcupine.Model{
	Init: func() interface{} { return int64(0) },
	Step: func(state, input, _ interface{}) (bool, interface{}) {
		held, op := state.(int64), input.(operation)
		switch {
		case op.Kind == "get":
			return op.Value == held, held
		case op.Kind == "put_if" && op.Expected != held:
			return op.Outcome != acknowledged, held
		default:
			return op.Outcome != refused, op.Value
		}
	},
	DescribeOperation: func(input, _ interface{}) string {
		op := input.(operation)
		if op.Kind == "put_if" {
			return fmt.Sprintf("%s: put %d if %d, %s", op.Client, op.Value, op.Expected, op.Outcome)
		}
		return fmt.Sprintf("%s: %s %d, %s", op.Client, op.Kind, op.Value, op.Outcome)
	},
}

const mostAccounts = 8

type accounts [mostAccounts]int64

// A bank never overdraws. A transfer answers with both new balances, and an audit with all.
var bank = porcupine.Model{
	Init: func() interface{} { return accounts{} },
	Step: func(state, input, _ interface{}) (bool, interface{}) {
		held, op := state.(accounts), input.(operation)
		var told accounts
		copy(told[:], op.Balances)
		switch {
		case op.Kind == "open":
			return true, told
		case op.Kind == "audit":
			return told == held, held
		case held[op.From] < op.Amount:
			return op.Outcome != acknowledged, held
		}
		held[op.From] -= op.Amount
		held[op.To] += op.Amount
		agrees := op.Outcome == acknowledged && told == accounts{held[op.From], held[op.To]}
		return agrees || op.Outcome == unknown, held
	},
	DescribeOperation: func(input, _ interface{}) string {
		op := input.(operation)
		if op.Kind == "transfer" {
			return fmt.Sprintf("%s: %d from %d to %d, %s %v", op.Client, op.Amount, op.From, op.To, op.Outcome, op.Balances)
		}
		return fmt.Sprintf("%s: %s %v", op.Client, op.Kind, op.Balances)
	},
}
