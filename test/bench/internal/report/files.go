package report

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	baseName = "performance"
	// Save leaves what stands above this line in the page.
	marker = "<!-- The benchmark writes the rest of this page. -->\n"
)

// Report holds the latest result of each measure.
type Report struct {
	Results []Result `json:"results"`
}

// Open creates dir if it is missing, and returns the report in it or an empty one.
func Open(dir string) (*Report, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	path := filepath.Join(dir, baseName+".json")
	var r Report
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return &r, nil
	} else if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(text, &r); err != nil {
		return nil, fmt.Errorf("%s is not a report; remove it or choose another directory: %w", path, err)
	}
	return &r, nil
}

// Put replaces the result of the same name. The results follow order, and those
// that it does not name are dropped.
func (r *Report) Put(result Result, order []string) {
	candidates := append([]Result{result}, r.Results...)
	r.Results = nil
	for _, name := range order {
		if i := slices.IndexFunc(candidates, func(c Result) bool { return c.Name == name }); i >= 0 {
			r.Results = append(r.Results, candidates[i])
		}
	}
}

// Save writes performance.json, performance.md and performance.svg into dir.
func (r *Report) Save(dir string) error {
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
