package compatibility

import (
	"fmt"
	"go/types"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/packages"
)

// public returns the packages that users can import, by their directory. Type
// checks write to them, so the tests that use them take turns.
var public = sync.OnceValues(func() (map[string]*packages.Package, error) {
	found := map[string]*packages.Package{}
	for _, module := range []string{"../..", "../../rabbitmq", "../../rocketmq"} {
		loaded, err := packages.Load(&packages.Config{Dir: module, Mode: packages.NeedName | packages.NeedImports | packages.NeedTypes}, "./...")
		if err != nil {
			return nil, err
		}
		for _, pkg := range loaded {
			dir := strings.TrimPrefix(pkg.PkgPath, modulePath+"/")
			parts := strings.Split(dir, "/")
			if len(pkg.Errors) > 0 {
				return nil, pkg.Errors[0]
			}
			if pkg.Name != "main" && !slices.Contains(parts, "internal") && parts[0] != "examples" && parts[0] != "deploy" && parts[0] != "test" {
				found[dir] = pkg
			}
		}
	}
	return found, nil
})

func apiFile(dir string) string { return "testdata/api/" + strings.ReplaceAll(dir, "/", ".") + ".txt" }

// breaks lists what the recorded declarations promised and pkg does not keep.
func breaks(t *testing.T, source string, pkg *types.Package) (broken []string) {
	t.Helper()
	released, err := parse(source, pkg)
	if err != nil {
		return []string{err.Error()}
	}
	for _, change := range apidiff.Changes(released, pkg).Changes {
		if !change.Compatible {
			broken = append(broken, change.Message)
		}
	}
	// apidiff ignores tags, but they name the members of the commands' JSON.
	kept := tags(pkg)
	for _, tag := range tags(released) {
		if !slices.Contains(kept, tag) {
			broken = append(broken, tag+": changed")
		}
	}
	return broken
}

func tags(pkg *types.Package) (all []string) {
	for _, name := range pkg.Scope().Names() {
		if fields, ok := pkg.Scope().Lookup(name).Type().Underlying().(*types.Struct); ok {
			for i := range fields.NumFields() {
				if fields.Tag(i) != "" {
					all = append(all, fmt.Sprintf("%s.%s %s", name, fields.Field(i).Name(), fields.Tag(i)))
				}
			}
		}
	}
	return all
}

func TestTheExportedAPIOnlyGrows(t *testing.T) {
	all, err := public()
	require.NoError(t, err)
	var present []string
	for dir, pkg := range all {
		present = append(present, apiFile(dir))
		t.Run(dir, func(t *testing.T) {
			if released := recorded(t, apiFile(dir)); released != "" {
				require.Empty(t, breaks(t, released, pkg.Types), "this breaks programs written against a release")
			}
			today, err := declarations(pkg.Types)
			require.NoError(t, err)
			keepCurrent(t, apiFile(dir), today)
		})
	}
	files, err := filepath.Glob(apiFile("*"))
	require.NoError(t, err)
	require.ElementsMatch(t, files, present, "a released package is gone")
}

func TestABreakIsNoticed(t *testing.T) {
	all, err := public()
	require.NoError(t, err)
	for _, c := range []struct{ dir, today, released string }{
		{"outbox", "func New(", "func Open("},
		{"outbox", "events []Event", "events ...Event"},
		{"inbox", "Topics() []string", ""},
		{"inbox", `"*"`, `"any"`},
		{"admin", `json:"pending"`, `json:"backlog"`},
		{"relay", `"log/slog"`, `slog "log"`},
	} {
		today, err := declarations(all[c.dir].Types)
		require.NoError(t, err)
		require.Contains(t, today, c.today)
		assert.NotEmpty(t, breaks(t, strings.Replace(today, c.today, c.released, 1), all[c.dir].Types), c.today)
	}
}

// Each package may import only those that come before it.
func TestImportsRunOneWay(t *testing.T) {
	layers := [][]string{
		{"migrations", "outbox", "relay", "inbox", "machine", "httponce"},
		{"kafka", "rabbitmq", "rocketmq", "inbox/redisfilter", "pgoncetest", "event"},
		{"admin", "webhook", "saga", "event/eventpb"},
		{"admin/dashboard", "conformance"},
	}
	layerOf := func(dir string) int {
		return slices.IndexFunc(layers, func(layer []string) bool { return slices.Contains(layer, dir) })
	}
	all, err := public()
	require.NoError(t, err)
	for dir, pkg := range all {
		require.NotEqual(t, -1, layerOf(dir), "give %s a layer", dir)
		for path := range pkg.Imports {
			if other := strings.TrimPrefix(path, modulePath+"/"); all[other] != nil {
				assert.Less(t, layerOf(other), layerOf(dir), "%s imports %s", dir, other)
			}
		}
	}

	list := []string{"list", "-deps"}
	for _, dir := range layers[0] {
		list = append(list, "./"+dir)
	}
	compiled := run(t, "../..", nil, "go", list...)
	for _, heavy := range []string{"sarama", "franz-go", "go-redis", "testify"} {
		assert.NotContains(t, compiled, heavy, "the core packages compile no such client")
	}
}
