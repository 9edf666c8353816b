package command

import (
	"errors"
	"log/slog"
	"strings"

	"github.com/spf13/pflag"

	"github.com/pgonce/pgonce/internal/flagenv"
)

// Setting is one of a broker's variables.
type Setting struct {
	Variable string
	// Field is what the broker's package calls the setting in its errors, such as "Config.URL".
	Field string
	// Usage is the help of the flag, which is named after the variable. Leave it empty
	// for a secret, which then has no flag: a command line is public.
	Usage string
}

func (s Setting) flag() string { return strings.ToLower(strings.ReplaceAll(s.Variable, "_", "-")) }

// Opener makes a publisher. setting returns the value of a variable, or of its flag.
type Opener func(setting func(variable string) string, log *slog.Logger) (Publisher, error)

// FromSettings returns a Broker.Bind for a broker whose settings are all text. The first is its address.
func FromSettings(open Opener, settings ...Setting) func(*pflag.FlagSet) BrokerFlags {
	return func(flags *pflag.FlagSet) BrokerFlags {
		f := settingFlags{open: open, settings: settings, values: map[string]*string{}}
		for _, s := range settings {
			if s.Usage != "" {
				f.values[s.Variable] = flags.String(s.flag(), "", s.Usage)
				flagenv.Bind(flags, s.flag(), s.Variable)
			}
		}
		return f
	}
}

type settingFlags struct {
	open     Opener
	settings []Setting
	values   map[string]*string // of the flags, by variable
}

func (f settingFlags) Given() bool { return strings.TrimSpace(*f.values[f.settings[0].Variable]) != "" }

func (f settingFlags) Publisher(getenv func(string) string, log *slog.Logger) (Publisher, error) {
	if address := f.settings[0]; !f.Given() {
		return nil, errors.New("set " + address.Variable + " (--" + address.flag() + ") to " + address.Usage)
	}
	publisher, err := f.open(func(variable string) string {
		if value := f.values[variable]; value != nil {
			return strings.TrimSpace(*value)
		}
		return strings.TrimSpace(getenv(variable))
	}, log)
	if err == nil {
		return publisher, nil
	}
	text := err.Error()
	for _, s := range f.settings {
		text = strings.ReplaceAll(text, s.Field, s.Variable)
	}
	return nil, errors.New(text)
}
