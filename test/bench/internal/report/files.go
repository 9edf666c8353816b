package report

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

const (
	baseName = "performance"
	// Save leaves what stands above this line in the page.
	marker = "<!-- The benchmark writes the rest of this page. -->\n"
)

// Report holds the results of one run.
type Report struct {
	Setting Setting `json:"setting"`
	// Whole is set when a run has come to its end, with every measure at its own size and rounds.
	Whole   bool     `json:"whole"`
	Results []Result `json:"results"`
}

// Publish copies the report that is saved in from to the directory to, if it is of a whole run.
func Publish(from, to string) error {
	path := filepath.Join(from, baseName+".json")
	text, err := os.ReadFile(path)
	if err != nil {
		return fmt.Errorf("there is no run to publish; make one with `make bench`: %w", err)
	}
	var r Report
	if err := json.Unmarshal(text, &r); err != nil {
		return fmt.Errorf("%s is not a report: %w", path, err)
	}
	if !r.Whole {
		return fmt.Errorf("%s is not of a whole run: let `make bench` run to its end, without --only, --skip, --scale or --rounds", path)
	}
	return r.Save(to)
}

// Save writes performance.json, performance.md and performance.svg into dir, which it
// creates if need be. The figures of any earlier run there are replaced, all of them.
func (r *Report) Save(dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	text, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	page, err := os.ReadFile(filepath.Join(dir, baseName+".md"))
	if errors.Is(err, fs.ErrNotExist) {
		page = []byte("# Performance\n\n")
	} else if err != nil {
		return err
	}
	preface, _, _ := strings.Cut(string(page), marker)
	for extension, content := range map[string]string{".json": string(text) + "\n", ".md": preface + marker + r.markdown(), ".svg": r.chart()} {
		// Renaming keeps the earlier results if the write is cut short.
		path := filepath.Join(dir, baseName+extension)
		if err := os.WriteFile(path+".partial", []byte(content), 0o644); err != nil {
			return err
		}
		if err := os.Rename(path+".partial", path); err != nil {
			return err
		}
	}
	return nil
}
