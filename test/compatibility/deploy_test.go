package compatibility

import (
	"maps"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/compose-spec/compose-go/v2/loader"
	"github.com/compose-spec/compose-go/v2/types"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

const dockerfile = "../../Dockerfile"

// relayKnows checks a container's command, flags and variables against the record of the relay's
// help, which TestTheRelaysFlagsAndVariablesOnlyGrow keeps true. Write a flag's value after "=".
func relayKnows(t *testing.T, container string, args, variables []string) {
	t.Helper()
	if len(args) == 0 {
		args = []string{"run"} // the image's CMD
	}
	command, given := "relay", []string{"--help"} // Every command that exists has this flag.
	for _, arg := range args {
		if name, _, _ := strings.Cut(arg, "="); strings.HasPrefix(name, "-") {
			given = append(given, name)
		} else {
			command += " " + arg
		}
	}
	for _, variable := range variables {
		given = append(given, "$"+variable)
	}
	known := strings.Split(recorded(t, "testdata/flags.txt"), "\n")
	for _, name := range given {
		assert.True(t, slices.Contains(known, command+" "+name), "%s: there is no `%s %s`", container, command, name)
	}
}

func TestComposeStartsWhatExists(t *testing.T) {
	t.Parallel()
	project, err := loader.LoadWithContext(t.Context(),
		types.ConfigDetails{WorkingDir: "../..", ConfigFiles: types.ToConfigFiles([]string{"../../compose.yaml"}), Environment: types.Mapping{}},
		loader.WithProfiles([]string{"*"}))
	require.NoError(t, err)
	relays := 0
	for name, service := range project.Services {
		if service.Build == nil {
			continue
		}
		assert.True(t, strings.Contains(recorded(t, dockerfile), " AS "+service.Build.Target+"\n"), "%s: the Dockerfile has no target %q", name, service.Build.Target)
		if service.Build.Target == "relay" {
			relays++
			relayKnows(t, name, service.Command, slices.Collect(maps.Keys(service.Environment)))
		}
	}
	require.NotZero(t, relays)
}

func TestTheDockerfileCopiesWhatItBuilds(t *testing.T) {
	t.Parallel()
	builds := regexp.MustCompile(`(?m)AS (\S+)\n(?:.+\n)*RUN .*go build (?:-C (\S+) )?.*-o (\S+) (.*)$`)
	var built, copied []string
	for _, build := range builds.FindAllStringSubmatch(recorded(t, dockerfile), -1) {
		stage, module, out, packages := build[1], build[2], build[3], build[4]
		for pkg := range strings.FieldsSeq(packages) {
			assert.FileExists(t, filepath.Join("../..", module, pkg, "main.go"))
			built = append(built, stage+" "+out+path.Base(pkg))
		}
	}
	for _, line := range regexp.MustCompile(`COPY --from=(\S+ \S+)`).FindAllStringSubmatch(recorded(t, dockerfile), -1) {
		copied = append(copied, line[1])
	}
	require.NotEmpty(t, built)
	require.ElementsMatch(t, built, copied)
}

// manifests returns the paths of the Kubernetes manifests, each of which is one Deployment of the relay.
func manifests(t *testing.T) []string {
	files, err := filepath.Glob("../../deploy/kubernetes/*.yaml")
	require.NoError(t, err)
	require.NotEmpty(t, files)
	return files
}

func TestTheManifestsFitKubernetesSchemas(t *testing.T) {
	t.Parallel()
	env, files := []string{"PYTHON=" + testenv.Python(t, "pip")}, manifests(t)
	report := run(t, "", env, "../../tools/kubernetes-validate", append([]string{"--strict"}, files...)...)
	// It only warns of a kind or an API version that it does not know.
	require.Equal(t, len(files), strings.Count(report, " passed for "), report)
}

func TestTheManifestsGiveTheRelayWhatItKnows(t *testing.T) {
	t.Parallel()
	type container struct {
		Name string
		Args []string
		Env  []struct{ Name string }
	}
	type pod struct {
		InitContainers []container `yaml:"initContainers"`
		Containers     []container
	}
	for _, file := range manifests(t) {
		var deployment struct {
			Spec struct{ Template struct{ Spec pod } }
		}
		require.NoError(t, yaml.Unmarshal([]byte(recorded(t, file)), &deployment))
		spec := deployment.Spec.Template.Spec
		require.NotEmpty(t, spec.Containers, file)
		for _, c := range slices.Concat(spec.InitContainers, spec.Containers) {
			var variables []string
			for _, variable := range c.Env {
				variables = append(variables, variable.Name)
			}
			relayKnows(t, file+", container "+c.Name, c.Args, variables)
		}
	}
}
