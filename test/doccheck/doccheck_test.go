package doccheck

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	repository = os.DirFS("../..")
	goBlock    = regexp.MustCompile("(?ms)^ *```go\n(.*?)^ *```")
	anyCode    = regexp.MustCompile("(?ms)^ *```.*?^ *```|`[^`\n]*`")
	link       = regexp.MustCompile(`\]\(([^)#:\s]*)(?:#([^)\s]+))?\)`)
	heading    = regexp.MustCompile(`(?m)^#+ (.*)$`)
	notInSlug  = regexp.MustCompile(`[^\pL\pN _-]`)
)

// read returns the text of every file with the extension, by path.
func read(t *testing.T, extension string) map[string]string {
	t.Helper()
	files := map[string]string{}
	require.NoError(t, fs.WalkDir(repository, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || path.Ext(name) != extension || entry.IsDir() {
			return err
		}
		text, err := fs.ReadFile(repository, name)
		files[name] = string(text)
		return err
	}))
	require.NotEmpty(t, files)
	return files
}

func squeeze(code string) string { return strings.Join(strings.Fields(code), " ") }

// A block may join several excerpts, with blank lines between them.
func TestGoInTheDocsComesFromCompiledFiles(t *testing.T) {
	t.Parallel()
	var compiled strings.Builder
	for _, code := range read(t, ".go") {
		compiled.WriteString(squeeze(code))
	}
	for name, page := range read(t, ".md") {
		for _, block := range goBlock.FindAllStringSubmatch(page, -1) {
			for excerpt := range strings.SplitSeq(block[1], "\n\n") {
				assert.True(t, strings.Contains(compiled.String(), squeeze(excerpt)), "%s shows code that is in no Go file:\n%s", name, excerpt)
			}
		}
	}
}

func TestLinksInTheDocsLeadSomewhere(t *testing.T) {
	t.Parallel()
	pages := read(t, ".md")
	for name, page := range pages {
		for _, match := range link.FindAllStringSubmatch(anyCode.ReplaceAllString(page, ""), -1) {
			target := name
			if match[1] != "" {
				target = path.Join(path.Dir(name), match[1])
			}
			_, err := fs.Stat(repository, target)
			if assert.NoError(t, err, name) && match[2] != "" {
				assert.Contains(t, anchors(pages[target]), match[2], "%s links to %s", name, target)
			}
		}
	}
}

func anchors(page string) (slugs []string) {
	for _, match := range heading.FindAllStringSubmatch(page, -1) {
		slugs = append(slugs, strings.ReplaceAll(notInSlug.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return slugs
}
