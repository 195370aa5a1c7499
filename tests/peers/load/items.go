package main

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
)

const valueBytes = 100

// id matches scattered_id in tests/bench.
func id(n uint64) string {
	return fmt.Sprintf("%016x", n*0x9e3779b97f4a7c15)
}

// value is random, so that compression flatters nothing.
func value() []byte {
	bytes := make([]byte, 0, valueBytes+8)
	for len(bytes) < valueBytes {
		bytes = binary.LittleEndian.AppendUint64(bytes, rand.Uint64())
	}
	return bytes[:valueBytes]
}
