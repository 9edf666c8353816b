package command

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf16"

	"github.com/pgonce/pgonce/internal/safe"
)

// cellBytes limits each value in text output. JSON is never cut.
const cellBytes = 1100

// page is text output, with columns aligned at tabs.
type page struct{ w *tabwriter.Writer }

// linef writes a line. Every string argument is escaped, so that none can move
// the cursor, break a column or forge a line.
func (p page) linef(format string, args ...any) {
	for i, arg := range args {
		if text, ok := arg.(string); ok {
			args[i] = safe.Text(text, cellBytes)
		}
	}
	_, _ = fmt.Fprintf(p.w, format+"\n", args...)
}

// print writes a command's result: as JSON under --json, otherwise through text.
func (a *app) print(result any, text func(page)) error {
	var out bytes.Buffer
	if a.json {
		if err := encode(&out, result, ""); err != nil {
			return err
		}
		out.WriteByte('\n')
	} else {
		p := page{tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)}
		text(p)
		_ = p.w.Flush()
	}
	return a.write(out.Bytes())
}

// encode writes JSON whose lines after the first start with margin.
func encode(out *bytes.Buffer, value any, margin string) error {
	encoded, err := json.MarshalIndent(value, margin, "  ")
	// JSON allows some characters raw that a terminal obeys.
	for _, r := range string(encoded) {
		if unicode.IsGraphic(r) || r == '\n' {
			out.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(out, `\u%04x`, unit)
		}
	}
	return err
}

func (a *app) write(result []byte) error {
	if _, err := a.stdout.Write(result); err != nil {
		return fmt.Errorf("write the result: %w", err)
	}
	return nil
}

// changed reports how many things a command changed. None is an answer of no.
func (a *app) changed(verb string, n int64, ifNone string) error {
	if err := a.print(map[string]any{verb: n}, func(out page) { out.linef("%s: %d", verb, n) }); err != nil || n > 0 {
		return err
	}
	return answerIsNo("%s", ifNone)
}

// warn tells the operator which promise a command has set aside.
func (a *app) warn(warning string) {
	_, _ = fmt.Fprintln(a.stderr, "warning:", warning)
}

// progress returns a function that shows a share of work on a terminal, or nil
// if stderr is none, and a function that wipes it.
func (a *app) progress(doing string) (show func(float64), wipe func()) {
	if file, ok := a.stderr.(*os.File); ok {
		if info, err := file.Stat(); err == nil && info.Mode()&os.ModeCharDevice != 0 {
			return func(done float64) { _, _ = fmt.Fprintf(file, "\r%s %3.0f%%", doing, 100*done) },
				func() { _, _ = fmt.Fprintf(file, "\r%*s\r", len(doing)+5, "") }
		}
	}
	return nil, func() {}
}

// bizIDOf is a table's cell for a biz ID, which means something only within its tenant.
func bizIDOf(tenant, bizID string) string {
	if tenant == "" {
		return cmp.Or(bizID, "-")
	}
	return bizID + " (tenant " + tenant + ")"
}

func clock(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.UTC().Format("2006-01-02T15:04:05.000Z")
}

func age(seconds float64) string {
	d := time.Duration(seconds * float64(time.Second))
	if d < 10*time.Second {
		return d.Round(time.Millisecond).String()
	}
	return d.Round(time.Second).String()
}
