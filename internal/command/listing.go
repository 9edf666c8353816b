package command

import (
	"bytes"
	"fmt"
	"math"

	"github.com/spf13/pflag"
)

// listing prints a list of messages a page at a time, so that its length costs no memory.
type listing struct {
	flags *pflag.FlagSet
	limit int
	after string
}

func (l *listing) bind(flags *pflag.FlagSet) {
	l.flags = flags
	flags.IntVar(&l.limit, "limit", 100, "the most to list; with --all, there is no limit unless you give one")
	flags.Var((*nonEmpty)(&l.after), "after", "go on where an earlier list ended, as that said")
}

// printList writes one JSON array, or a heading and a row for each element. After an
// error the array stays open, so that no script takes it for the whole list.
func printList[T any](l *listing, a *app, all bool, ifNone, heading string, read func(after string, limit int) ([]T, string, error), row func(page, T)) error {
	const pageSize = 1000
	most := l.limit
	if most < 1 {
		return mistake("--limit %d is out of range: give 1 or more, or --all for no limit", most)
	} else if all && !l.flags.Changed("limit") {
		most = math.MaxInt
	}
	listed, next := 0, l.after
	for more := true; more; more = next != "" && listed < most {
		found, following, err := read(next, min(most-listed, pageSize))
		if err != nil {
			return err
		}
		if a.json {
			err = printElements(a, found, listed == 0)
		} else {
			err = a.print(nil, func(out page) {
				if listed == 0 && len(found) > 0 {
					out.linef(heading)
				}
				for _, m := range found {
					row(out, m)
				}
			})
		}
		if err != nil {
			return err
		}
		listed, next = listed+len(found), following
	}
	more := fmt.Sprintf("There are more: add --after %s for the next ones, or --all and no --limit for every one.", next)
	switch {
	case listed == 0:
		return a.print([]T{}, func(out page) { out.linef("%s", ifNone) })
	case a.json:
		if next != "" {
			a.warn(more)
		}
		return a.write([]byte("\n]\n"))
	case next != "":
		return a.write([]byte(more + "\n"))
	}
	return nil
}

// printElements writes a part of a JSON array.
func printElements[T any](a *app, elements []T, first bool) error {
	var out bytes.Buffer
	for i, m := range elements {
		if first && i == 0 {
			out.WriteString("[\n  ")
		} else {
			out.WriteString(",\n  ")
		}
		if err := encode(&out, m, "  "); err != nil {
			return err
		}
	}
	return a.write(out.Bytes())
}
