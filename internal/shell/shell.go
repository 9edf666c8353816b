// Package shell writes commands for an operator to paste.
package shell

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/pgonce/pgonce/internal/safe"
)

var plain = regexp.MustCompile(`^[\w./:-]+$`)

// Join quotes each argument so that a shell reads it as one word and expands nothing.
// The result is safe to print: an argument with a character that a terminal would
// obey is written as $'…', which bash and zsh read.
func Join(args ...string) string {
	words := make([]string, len(args))
	for i, arg := range args {
		switch {
		case plain.MatchString(arg):
			words[i] = arg
		case safe.Text(arg, len(arg)+1) == arg:
			words[i] = "'" + strings.ReplaceAll(arg, "'", `'\''`) + "'"
		default:
			var escaped strings.Builder
			for _, b := range []byte(arg) {
				fmt.Fprintf(&escaped, `\%03o`, b)
			}
			words[i] = "$'" + escaped.String() + "'"
		}
	}
	return strings.Join(words, " ")
}
