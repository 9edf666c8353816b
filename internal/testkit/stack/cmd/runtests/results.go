package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// skipReason finds what a test gave to t.Skip, which is its last message.
var skipReason = regexp.MustCompile(`(?s)^.*\.go:\d+: ([^\n]+)`)

// event is a line of `go test -json`. Test is empty where it is about the package.
type event struct{ Action, Package, Test, Output string }

// results sorts tests into passed, failed and left out, and prints what go test
// would without -json.
type results struct {
	out          io.Writer
	all, verbose bool

	passed int
	failed []string // packages
	left   []leftTest
}

// packageRun is what is known of a package that has not ended.
type packageRun struct {
	// output holds the lines of each test that has not ended, and under "" the package's own.
	output map[string][]string
	failed bool
}

// read takes one module's events. It reports whether a package ended with
// "fail", which explains why go test's exit status is not 0.
func (r *results) read(module string, events io.Reader) (explained bool, err error) {
	packages := map[string]*packageRun{}
	for lines := bufio.NewReader(events); ; {
		line, err := lines.ReadBytes('\n')
		if errors.Is(err, io.EOF) {
			return explained, nil
		} else if err != nil {
			return explained, err
		}
		var e event
		if json.Unmarshal(line, &e) != nil {
			e = event{Output: string(line)}
		}
		if r.verbose || e.Package == "" { // The compiler's errors belong to no package.
			r.print(e.Output)
		}
		if packages[e.Package] == nil {
			packages[e.Package] = &packageRun{output: map[string][]string{}}
		}
		switch p := packages[e.Package]; {
		case e.Action == "output":
			p.output[e.Test] = append(p.output[e.Test], e.Output)
		case e.Action != "pass" && e.Action != "fail" && e.Action != "skip":
		case e.Test != "":
			r.endTest(module, p, e)
		default:
			r.endPackage(p, e)
			explained = explained || e.Action == "fail"
		}
	}
}

func (r *results) endTest(module string, p *packageRun, e event) {
	output := p.output[e.Test]
	delete(p.output, e.Test)
	switch {
	case e.Action == "pass":
		r.passed++
	case e.Action == "skip" && !r.all:
		reason := "skipped without a reason"
		if match := skipReason.FindStringSubmatch(strings.Join(output, "")); match != nil {
			reason = match[1]
		}
		r.left = append(r.left, leftTest{module, e.Package, e.Test, reason})
	default:
		p.failed = true
		r.printOnce(output...)
		if e.Action == "skip" {
			r.print(e.Test + " was skipped, which `make test-all` counts as a failure\n")
		}
	}
}

func (r *results) endPackage(p *packageRun, e event) {
	own := p.output[""]
	delete(p.output, "")
	switch {
	case p.failed || e.Action == "fail":
		r.failed = append(r.failed, e.Package)
		// A test that never ended was cut off by a crash or the time limit.
		for _, test := range slices.Sorted(maps.Keys(p.output)) {
			r.printOnce(p.output[test]...)
		}
		r.printOnce(own...)
	case e.Action == "pass" && len(own) > 0:
		r.printOnce(own[len(own)-1])
	}
}

// printOnce prints lines that a verbose run has shown already.
func (r *results) printOnce(lines ...string) {
	for _, line := range lines {
		if !r.verbose && !strings.HasPrefix(line, "=== ") {
			r.print(line)
		}
	}
}

func (r *results) print(text string) { _, _ = io.WriteString(r.out, text) }
