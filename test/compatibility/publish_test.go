package compatibility

import (
	"bytes"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/mod/module"
	"golang.org/x/mod/zip"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// published are the directories of the modules that users install, the root first.
var published = append([]string{"."}, brokerModules...)

// pack writes the zip of the checkout's module in dir to a file.
func pack(t *testing.T, dir, version, file string) module.Version {
	packed, content := module.Version{Path: path.Join(modulePath, dir), Version: version}, new(bytes.Buffer)
	require.NoError(t, zip.CreateFromDir(content, packed, filepath.Join("../..", dir)))
	require.NoError(t, os.WriteFile(file, content.Bytes(), 0o644))
	return packed
}

// asProxy serves the modules' zips from a directory.
func asProxy(t *testing.T, u *user) {
	proxy := t.TempDir()
	for _, dir := range published {
		served := filepath.Join(proxy, modulePath, dir, "@v")
		require.NoError(t, os.MkdirAll(served, 0o755))
		pack(t, dir, u.version, filepath.Join(served, u.version+".zip"))
		for name, text := range map[string]string{
			"list":              u.version + "\n",
			u.version + ".info": `{"Version": "` + u.version + `"}`,
			u.version + ".mod":  recorded(t, filepath.Join("../..", dir, "go.mod")),
		} {
			require.NoError(t, os.WriteFile(filepath.Join(served, name), []byte(text), 0o644))
		}
	}
	u.env = append(u.env, "GOPROXY=file://"+proxy+","+goEnv(t, "GOPROXY"), "GONOPROXY=none", "GONOSUMDB="+modulePath+","+goEnv(t, "GONOSUMDB"))
}

// asRepository has git take a local repository for the modules' home.
func asRepository(t *testing.T, u *user) {
	u.env = append(u.env, "GIT_CONFIG_GLOBAL="+os.DevNull, "GIT_ALLOW_PROTOCOL=file", "GIT_CONFIG_COUNT=1",
		"GIT_CONFIG_KEY_0=url."+commit(t, u.version)+".insteadOf", "GIT_CONFIG_VALUE_0=https://"+modulePath,
		"GONOPROXY="+modulePath, "GONOSUMDB="+modulePath+","+goEnv(t, "GONOSUMDB"))
}

// asClone gives the user a clone of a local repository.
func asClone(t *testing.T, u *user) {
	u.clone = t.TempDir()
	run(t, "", nil, "git", "clone", commit(t, u.version), u.clone)
}

// commit tags the modules' files in a new repository, and returns its URL.
func commit(t *testing.T, version string) string {
	testenv.Program(t, "git")
	repository := filepath.Join(t.TempDir(), "pgonce")
	for _, dir := range published {
		file := filepath.Join(t.TempDir(), "module.zip")
		require.NoError(t, zip.Unzip(filepath.Join(repository, dir), pack(t, dir, version, file), file))
	}
	// A linked worktree has a file of this name, which would lead git to the real repository.
	require.NoError(t, os.RemoveAll(filepath.Join(repository, ".git")))
	env := []string{"GIT_CONFIG_GLOBAL=" + os.DevNull}
	run(t, repository, env, "git", "init")
	run(t, repository, env, "git", "add", ".")
	run(t, repository, env, "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Release")
	for _, dir := range published {
		run(t, repository, env, "git", "tag", path.Join(dir, version))
	}
	return "file://" + repository
}

// forgetAtEnd takes the made-up version out of the module cache. A cache of the
// test's own would have every dependency compiled again.
func forgetAtEnd(t *testing.T, version string) {
	cache := goEnv(t, "GOMODCACHE")
	t.Cleanup(func() {
		var leftovers []string
		for _, dir := range published {
			source, downloads := filepath.Join(cache, modulePath, dir)+"@"+version, filepath.Join(cache, "cache/download", modulePath, dir, "@v")
			_ = filepath.WalkDir(source, func(file string, _ os.DirEntry, _ error) error { return os.Chmod(file, 0o755) })
			files, _ := filepath.Glob(filepath.Join(downloads, version+".*"))
			leftovers = append(append(leftovers, files...), source, filepath.Join(downloads, "list"))
		}
		clones, _ := filepath.Glob(filepath.Join(cache, "cache/vcs/*.info"))
		for _, info := range clones {
			if strings.HasSuffix(recorded(t, info), "https://"+modulePath) {
				leftovers = append(leftovers, info, strings.TrimSuffix(info, ".info"))
			}
		}
		for _, leftover := range leftovers {
			require.NoError(t, os.RemoveAll(leftover))
		}
	})
}

func goEnv(t *testing.T, name string) string {
	return strings.TrimSpace(run(t, "", nil, "go", "env", name))
}
