package main

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
)

// leftTest is a test that `make test` leaves to `make test-all`.
type leftTest struct{ Module, Package, Name, Reason string }

// printLeft names the tests, under each reason.
func printLeft(w io.Writer, left []leftTest) {
	if len(left) == 0 {
		return
	}
	byReason := map[string][]string{}
	for _, test := range left {
		byReason[test.Reason] = append(byReason[test.Reason], strings.TrimPrefix(test.Package, "github.com/pgonce/pgonce/")+" "+test.Name)
	}
	_, _ = fmt.Fprintf(w, "%d are left to `make test-all`:\n", len(left))
	for _, reason := range slices.Sorted(maps.Keys(byReason)) {
		slices.Sort(byReason[reason])
		_, _ = fmt.Fprintf(w, "  %s\n      %s\n", reason, strings.Join(byReason[reason], "\n      "))
	}
}

func writeLeft(path string, left []leftTest) error {
	text, err := json.Marshal(left)
	if err != nil {
		return err
	}
	return os.WriteFile(path, text, 0o644)
}

func readLeft(path string) (left []leftTest, err error) {
	text, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(text, &left)
	}
	if err != nil {
		return nil, fmt.Errorf("LEFT must name a file that `make test LEFT=FILE` wrote: %w", err)
	}
	return left, nil
}

// jobsFor returns a job for each module, which runs just the given tests.
func jobsFor(left []leftTest, flags []string) (jobs []job) {
	packages, patterns := map[string][]string{}, map[string][]string{}
	for _, test := range left {
		if !slices.Contains(packages[test.Module], test.Package) {
			packages[test.Module] = append(packages[test.Module], test.Package)
		}
		// go test matches each level of a subtest's name by itself.
		pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(test.Name), "/", "$/^") + "$"
		patterns[test.Module] = append(patterns[test.Module], pattern)
	}
	for _, module := range slices.Sorted(maps.Keys(packages)) {
		jobs = append(jobs, job{module, slices.Concat(packages[module], []string{"-run", strings.Join(patterns[module], "|")}, flags)})
	}
	return jobs
}
