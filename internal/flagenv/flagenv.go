// Package flagenv lets an environment variable stand in for a flag that is not given.
package flagenv

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/spf13/pflag"
)

const annotation = "variable"

// Bind takes pairs of a flag's name and its variable's, and names the variable in
// the flag's help. It reads no variable, so that help never shows a value.
func Bind(flags *pflag.FlagSet, pairs ...string) {
	for ; len(pairs) >= 2; pairs = pairs[2:] {
		flag := flags.Lookup(pairs[0])
		flag.Annotations = map[string][]string{annotation: {pairs[1]}}
		flag.Usage += " ($" + pairs[1] + ")"
	}
}

var nextURL = regexp.MustCompile(`,(postgres(ql)?://)`)

// SplitURLs splits a list of database URLs at spaces, and at a comma before a URL.
// Any other comma is part of a URL, which may name several hosts.
func SplitURLs(list string) []string { return strings.Fields(nextURL.ReplaceAllString(list, " $1")) }

// Read sets each flag that the command line left out from its variable, unless
// that is blank. Call it after parsing.
func Read(flags *pflag.FlagSet, getenv func(string) string) (err error) {
	flags.VisitAll(func(flag *pflag.Flag) {
		if flag.Changed || len(flag.Annotations[annotation]) == 0 {
			return
		}
		name := flag.Annotations[annotation][0]
		value := strings.TrimSpace(getenv(name))
		if value == "" {
			return
		}
		values := []string{value}
		if flag.Value.Type() == "stringArray" {
			values = SplitURLs(value)
		}
		for _, value := range values {
			setErr := flag.Value.Set(strings.TrimSuffix(value, ","))
			if setErr != nil && flag.Value.Type() == "bool" {
				setErr = errors.New("give true or false")
			}
			if setErr != nil {
				err = fmt.Errorf("%s is invalid: %w", name, setErr)
			}
		}
	})
	return err
}
