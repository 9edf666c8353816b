package command

import (
	"cmp"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/internal/schema"
)

type build struct {
	Version       string `json:"version"`
	Go            string `json:"go"`
	SchemaVersion int    `json:"schema_version"`
}

// buildInfo reads the version that the go command stamped, from a tag or a commit.
func buildInfo() build {
	b := build{Version: "(devel)", Go: runtime.Version(), SchemaVersion: schema.Version}
	if info, ok := debug.ReadBuildInfo(); ok {
		b.Version = cmp.Or(info.Main.Version, b.Version)
	}
	return b
}

func (a *app) versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Show this binary's version and the schema version that it needs",
		Example: "  relay version --json",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			b := buildInfo()
			return a.print(b, func(p page) { p.linef("relay %s, %s, schema version %d", b.Version, b.Go, b.SchemaVersion) })
		},
	}
}
