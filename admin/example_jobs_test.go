package admin_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/pgonce/pgonce/admin"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// A bad deploy of the consumer "stock" has parked some messages, and applied others wrongly.
func Example_incident() {
	ctx := context.Background()
	var operations *admin.Admin // from New

	_, err := operations.Pause(ctx, "stock", admin.PauseOptions{By: "ann", Reason: "bad deploy"})
	check(err)
	now, err := operations.DatabaseTime(ctx, "stock")
	check(err)
	deployed := now.Add(-2 * time.Hour)

	// See why they have failed, and every message of each cause.
	groups, err := operations.ParkedGroups(ctx, admin.Selector{Consumer: "stock", Since: deployed}, admin.ParkedGroupOptions{})
	check(err)
	for _, group := range groups {
		fmt.Println(group.Count, "of type", group.Type, "are parked:", group.Error)
		for after := ""; ; {
			messages, next, err := operations.ParkedPage(ctx, admin.Selector{Consumer: "stock", Group: group.ID}, after, 1000)
			check(err)
			for _, m := range messages {
				fmt.Println(m.BizID, m.Reason)
			}
			if after = next; after == "" {
				break
			}
		}
	}

	// Once the deploy is rolled back:
	_, err = operations.Retry(ctx, admin.Selector{Consumer: "stock", Since: deployed}, admin.RetryOptions{By: "ann"})
	check(err)
	_, err = operations.Resume(ctx, "stock", "")
	check(err)

	// Once those have run, apply again what was applied wrongly.
	report, err := operations.Reprocess(ctx, admin.ReprocessOptions{Consumer: "stock", Type: "price.changed", Since: deployed, Later: "follow", By: "ann"})
	check(err)
	fmt.Println(report.Queued, "events of", report.Keys, "keys are applied again")
}

// A customer has asked to be forgotten.
func ExampleAdmin_Erase() {
	ctx := context.Background()
	var operations *admin.Admin // from New

	request := admin.EraseOptions{Tenant: "acme", Key: "customer-17", By: "ann", Reason: "request 2291", DryRun: true}
	report, err := operations.Erase(ctx, request)
	check(err)
	if report.Undelivered() > 0 {
		fmt.Println("try again once all is delivered, or set Discard")
		return
	}
	request.DryRun = false
	report, err = operations.Erase(ctx, request)
	check(err)
	fmt.Println(report.Events, "events are erased. Copies may be left in:", report.OutOfReach)
}

// A tenant has left, so nothing more is to go out for it.
func ExampleAdmin_CancelScheduled() {
	ctx := context.Background()
	var operations *admin.Admin // from New
	acme := admin.Selector{Tenant: "acme"}

	scheduled, _, err := operations.Scheduled(ctx, acme, "", 10)
	check(err)
	for _, m := range scheduled {
		fmt.Println(m.Type, "would go out at", m.DueAt)
	}
	recurring, _, err := operations.Recurring(ctx, acme, "", 10)
	check(err)
	for _, e := range recurring {
		fmt.Println(e.Type, "would next tick at", e.NextAt)
	}

	_, err = operations.StopRecurring(ctx, acme)
	check(err)
	_, err = operations.CancelScheduled(ctx, acme)
	check(err)
}

// Find the sagas that are stuck, and what has become of the events of each.
func ExampleAdmin_Sagas() {
	ctx := context.Background()
	var operations *admin.Admin // from New

	counts, err := operations.CountSagas(ctx)
	check(err)
	for _, c := range counts {
		fmt.Println(c.Name, c.Status, c.Step, c.Count)
	}

	stuck, err := operations.Sagas(ctx, admin.SagaSelector{Name: "checkout", Stuck: true}, 10)
	check(err)
	for _, saga := range stuck {
		fmt.Println(saga.ID, "waits for", saga.Step)
		steps, err := operations.TraceWith(ctx, saga.ID, admin.TraceOptions{Tenant: saga.Tenant, Search: true})
		check(err)
		for _, step := range steps {
			fmt.Println(step.At, step.Type, step.What, step.Consumer)
		}
	}
}

// Kafka has deleted records that the consumer "stock" had not read.
func ExampleAdmin_Anomalies() {
	ctx := context.Background()
	var operations *admin.Admin // from New
	skipped := admin.AnomalySelector{Kind: "skipped", Consumer: "stock"}

	anomalies, err := operations.Anomalies(ctx, skipped, 100)
	check(err)
	for _, anomaly := range anomalies {
		fmt.Println(anomaly.NoticedAt, anomaly.Topic, anomaly.Detail)
	}
	_, err = operations.Reconcile(ctx, admin.ReconcileOptions{Consumer: "stock", Repair: true})
	check(err)
	_, err = operations.ClearAnomalies(ctx, skipped)
	check(err)
}

// A consumer has moved from inbox.FromOutbox to the broker, so retention need not wait for it.
func ExampleAdmin_DropReader() {
	ctx := context.Background()
	var operations *admin.Admin // from New

	status, err := operations.Status(ctx)
	check(err)
	for _, reader := range status.Readers {
		if reader.Consumer == "stock" && reader.CanMove && !reader.Running {
			_, err := operations.DropReader(ctx, admin.DropReaderOptions{Consumer: reader.Consumer, Inbox: reader.Inbox})
			check(err)
		}
	}
}

// Consumers that publish follow-ups have outboxes too. This counts the backlog of each.
func ExampleAdmin_Outboxes() {
	var operations *admin.Admin // from New, with Config.Consumers

	for name, outbox := range operations.Outboxes() {
		status, err := outbox.ExactStatus(context.Background())
		check(err)
		fmt.Println(name, "has", status.Pending, "pending")
	}
}
