// Command checker decides whether recorded histories of registers and of a bank are linearizable.
//
// It reads one operation from each line of a file, and prints a verdict for each history. It exits
// with 0 if all are linearizable, 1 if any is not or could not be decided, and 2 on bad input.
package main

import (
	"flag"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/anishathalye/porcupine"
)

func main() {
	timeout := flag.Duration("timeout", 5*time.Minute, "how long one history may take")
	flag.Parse()
	if flag.NArg() != 1 {
		fmt.Fprintln(os.Stderr, "usage: checker [-timeout DURATION] HISTORY.jsonl")
		os.Exit(2)
	}
	passed, err := checkFile(flag.Arg(0), *timeout, os.Stdout)
	if err != nil {
		fmt.Fprintln(os.Stderr, "checker:", err)
		os.Exit(2)
	}
	if !passed {
		os.Exit(1)
	}
}

// checkFile draws each history that is not linearizable in a web page beside the file.
func checkFile(path string, timeout time.Duration, out io.Writer) (bool, error) {
	file, err := os.Open(path)
	if err != nil {
		return false, err
	}
	defer file.Close()
	histories, err := readHistories(file)
	if err != nil {
		return false, fmt.Errorf("%s: %w", path, err)
	}
	passed := true
	for number, history := range histories {
		result, info := porcupine.CheckOperationsVerbose(history.model, history.operations, timeout)
		passed = passed && result == porcupine.Ok
		switch result {
		case porcupine.Ok:
			fmt.Fprintf(out, "linearizable: %s\n", history.name)
		case porcupine.Illegal:
			page := fmt.Sprintf("%s.%d.html", path, number)
			fmt.Fprintf(out, "not linearizable: %s, drawn in %s\n", history.name, page)
			if err := porcupine.VisualizePath(history.model, info, page); err != nil {
				return false, err
			}
		default:
			fmt.Fprintf(out, "undecided after %s: %s\n", timeout, history.name)
		}
	}
	return passed, nil
}
