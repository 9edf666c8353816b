package interop

import (
	"bytes"
	"encoding/base64"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"time"

	cehttp "github.com/cloudevents/sdk-go/v2/protocol/http"
	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/webhook"
)

func signingSecret(name string) string {
	return "whsec_" + base64.StdEncoding.EncodeToString([]byte(name+" secret, which is only for tests"))
}

func TestStandardWebhooksAndTheCloudEventsSDKAcceptAWebhook(t *testing.T) {
	t.Parallel()
	requests := make(chan *http.Request, 1)
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		assert.NoError(t, err)
		kept := r.Clone(t.Context())
		kept.Body = io.NopCloser(bytes.NewReader(body))
		requests <- kept
	}))
	defer server.Close()
	endpoint, err := webhook.New("billing", server.URL, webhook.Config{Secrets: []string{signingSecret("old"), signingSecret("new")}})
	require.NoError(t, err)

	for _, payload := range [][]byte{[]byte(`{"total": "3 €"}`), {0, 0xff, '\n'}, {}} {
		m := inbox.Message{
			Identity: inbox.Identity{Source: "shop", Type: "order.placed", BizID: "order-1"}, ID: "event-1", Topic: "orders", Key: "customer-1",
			Time: time.Date(2030, 1, 31, 15, 4, 5, 6000, time.UTC), Payload: payload,
			Headers: map[string]string{"content-type": "application/json", "ce_subject": "basket", "webhook-signature": "v1,forged"},
		}
		require.NoError(t, endpoint.Post(t.Context(), m))
		request := <-requests

		for name, valid := range map[string]bool{"old": true, "new": true, "other": false} {
			verifier, err := standardwebhooks.NewWebhook(signingSecret(name))
			require.NoError(t, err)
			require.Equal(t, valid, verifier.Verify(payload, request.Header) == nil, name)
			require.Error(t, verifier.Verify(append(slices.Clone(payload), ' '), request.Header))
		}
		event, err := cehttp.NewEventFromHTTPRequest(request)
		require.NoError(t, err)
		require.NoError(t, event.Validate())
		require.Equal(t, []any{"event-1", "shop", "order.placed", "basket", "application/json", string(payload), "order-1", "customer-1"},
			[]any{event.ID(), event.Source(), event.Type(), event.Subject(), event.DataContentType(), string(event.Data()),
				event.Extensions()["bizid"], event.Extensions()["partitionkey"]})
		require.True(t, m.Time.Equal(event.Time()))
	}
}
