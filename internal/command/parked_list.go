package command

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/safe"
)

const shownPayloadBytes = 64 << 10

func (p *parked) listCommand() *cobra.Command {
	var list listing
	cmd := p.subcommand(&cobra.Command{
		Use:   "list",
		Short: "List parked messages, then those that are held or being retried",
		Example: `  relay parked list
  relay parked list --consumer stock --error "no such product" --since 2h --all --json`,
	}, func(ctx context.Context, operations *admin.Admin) error {
		shared, ifNone := false, "Nothing is parked or held."
		if p.chosen.Consumer == "" {
			ifNone = "Nothing is parked or held in the outbox. For a consumer's messages add --consumer, or see `" + p.relative("groups", "") + "`."
		}
		err := printList(&list, p.app, p.chosen.All, ifNone, "STATE\tID\tTOPIC\tKEY\tTYPE\tBIZ ID\tPARKED AT\tSEQ\tREASON",
			func(after string, limit int) ([]admin.Message, string, error) {
				found, next, err := operations.ParkedPage(ctx, p.chosen, after, limit)
				shared = shared || shareAnIdentity(found)
				return found, next, err
			},
			func(out page, m admin.Message) {
				reason := m.Reason
				if m.HeldByBizID != "" {
					reason = cmp.Or(reason, "behind "+m.HeldByBizID)
				} else if m.State == "held" {
					reason = cmp.Or(reason, "its type is paused, or its key is busy")
				}
				out.linef("%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s", m.State, cmp.Or(m.ID, "-"), m.Topic, m.Key, m.Type, bizIDOf(m.Tenant, m.BizID), clock(m.ParkedAt), seqOf(m), reason)
			})
		if err != nil || !shared || p.json {
			return err
		}
		return p.print(nil, func(out page) {
			out.linef("Some of these are different payloads of one operation: choose among them with --seq.")
		})
	})
	list.bind(cmd.Flags())
	return cmd
}

func seqOf(m admin.Message) string {
	if m.Seq == 0 {
		return "-"
	}
	return strconv.FormatInt(m.Seq, 10)
}

// shareAnIdentity reports whether two messages of an inbox do, as a mismatch does with the first payload.
func shareAnIdentity(messages []admin.Message) bool {
	seen := map[[5]string]bool{}
	for _, m := range messages {
		identity := [5]string{m.Tenant, m.Source, m.Type, m.BizID, m.Occurrence}
		if m.Seq != 0 && seen[identity] {
			return true
		}
		seen[identity] = true
	}
	return false
}

func (p *parked) showCommand() *cobra.Command {
	return p.subcommand(&cobra.Command{
		Use:   "show",
		Short: "Show the first message that matches, with its headers and payload",
		Example: `  relay parked show --biz-id order-17
  relay parked show --consumer stock --key order-17 --json | jq -r .payload | base64 -d`,
	}, func(ctx context.Context, operations *admin.Admin) error {
		m, found, err := operations.Show(ctx, p.chosen)
		if err != nil {
			return err
		}
		if !found {
			return answerIsNo("no parked or held message matches: %s", p.whereToLook())
		}
		if matches, err := operations.Parked(ctx, p.chosen, 2); err == nil && shareAnIdentity(matches) {
			p.warn("other payloads of this operation match too: see `relay parked list`, and choose with --seq")
		}
		return p.print(m, func(out page) { out.message(m) })
	})
}

func (p page) message(m admin.Message) {
	for _, field := range [][2]string{
		{"state", m.State}, {"consumer", m.Consumer}, {"seq", seqOf(m)}, {"id", m.ID}, {"source", m.Source}, {"type", m.Type}, {"biz ID", m.BizID},
		{"occurrence", m.Occurrence}, {"tenant", m.Tenant}, {"topic", m.Topic}, {"key", m.Key}, {"origin", m.Origin},
		{"group", m.Group}, {"time", clock(m.Time)}, {"parked at", clock(m.ParkedAt)}, {"retry at", clock(m.RetryAt)},
	} {
		if field[1] != "" && field[1] != "-" {
			p.linef("%s\t%s", field[0], field[1])
		}
	}
	if m.Attempts > 0 {
		p.linef("attempts\t%d", m.Attempts)
	}
	if m.HeldByBizID != "" {
		p.linef("held by\t%s, whose ID is %s", m.HeldByBizID, cmp.Or(m.HeldByID, "-"))
	}
	if m.Intercepted {
		p.linef("intercepted\tit may crash its consumer, so a retry must name it")
	}
	if m.Unprovable {
		p.linef("unprovable\tit may have been applied before, so a retry needs --force")
	}
	// As bytes, these two are not cut to the size of a cell.
	p.linef("reason\t%s", []byte(safe.Text(m.Reason, shownPayloadBytes)))
	for _, name := range slices.Sorted(maps.Keys(m.Headers)) {
		p.linef("header\t%s: %s", name, m.Headers[name])
	}
	if m.Tombstone {
		p.linef("payload\tnone: this is a tombstone")
		return
	}
	p.linef("payload\t%d bytes\n%s", m.Bytes, []byte(safe.Text(string(m.Payload), shownPayloadBytes)))
}
