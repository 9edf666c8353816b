package stack

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"sync"
)

var builds struct {
	sync.Mutex
	dir   *tempDir
	paths map[string]string
}

// Build compiles a main package, once per process, and returns the program's
// path. Give an import path, such as github.com/pgonce/pgonce/cmd/relay, and
// any flags for go build. The program is removed after this process ends.
func Build(ctx context.Context, pkg string, flags ...string) (string, error) {
	builds.Lock()
	defer builds.Unlock()
	key := pkg + " " + strings.Join(flags, " ")
	if program, ok := builds.paths[key]; ok {
		return program, nil
	}
	if builds.dir == nil {
		dir, err := newTempDir("build", nil)
		if err != nil {
			return "", err
		}
		builds.dir, builds.paths = dir, map[string]string{}
	}
	dir, err := os.MkdirTemp(builds.dir.path, "")
	if err != nil {
		return "", err
	}
	name := path.Base(pkg)
	if name == "." || name == ".." {
		name = "main"
	}
	program := filepath.Join(dir, name)
	args := append(append([]string{"build", "-buildvcs=false", "-o", program}, flags...), pkg)
	if out, err := exec.CommandContext(ctx, "go", args...).CombinedOutput(); err != nil {
		return "", fmt.Errorf("build %s: %w\n%s", pkg, err, out)
	}
	builds.paths[key] = program
	return program, nil
}
