package httponce_test

import (
	"fmt"
	"mime/multipart"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/httponce"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func (s *site) token(account string) string {
	token, err := s.IssueToken(post("", "Account", account))
	require.NoError(s.t, err)
	return token
}

func form(token string) *http.Request {
	return post("sku=lamp&"+httponce.TokenField+"="+token, "Content-Type", "application/x-www-form-urlencoded")
}

func TestOnceATokenIsSpentWithTheHandlersWrites(t *testing.T) {
	s := newSite(t)
	token := s.token("ann")
	require.Zero(t, s.count(fmt.Sprintf(`http_token WHERE position('%s' IN id) > 0`, token)))
	fails := s.order(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(500) })
	require.Equal(t, 500, serve(s.RequireToken(fails), form(token)).Code)
	require.Equal(t, 1, s.count("http_token"))

	h := s.RequireToken(s.order(nil))
	first := serve(h, form(token))
	require.Contains(t, first.Body.String(), "sku=lamp")
	require.Equal(t, first.Body.String(), serve(h, form(token)).Body.String())
	requireProblem(t, serve(h, form(token+"&gift=1")), 422, "another")
	s.requireCommitted(1, 1)

	s.exec(`DELETE FROM {schema}.http_response`)
	requireProblem(t, serve(h, form(token)), 403, "Load the form again")
	s.requireCommitted(1, 0)
}

func TestOnlyTheCallersOwnLiveTokenIsTaken(t *testing.T) {
	s := newSite(t)
	h := s.RequireToken(s.order(nil))
	expired := s.token("ann")
	s.exec(`UPDATE {schema}.http_token SET expires_at = now()`)
	for _, token := range []string{expired, s.token("bob"), "made-up", "%00%ff"} {
		requireProblem(t, serve(h, form(token)), 403, "unknown or has expired")
	}
	requireProblem(t, serve(h, form("")), 400, httponce.TokenField)
	s.requireCommitted(0, 0)
	require.Equal(t, 1, s.count(`http_token WHERE expires_at - now() BETWEEN '23:50' AND '24:00'`))
	_, err := s.IssueToken(post("", "Account", ""))
	require.ErrorContains(t, err, "Config.Caller")
}

func TestAFormShownAgainGetsItsTokenInTheSameTransaction(t *testing.T) {
	s := newSite(t)
	s = s.replica(testenv.Connect(t, testenv.DatabaseURL(t)+"&pool_max_conns=1"), httponce.Config{})
	again := serve(s.RequireToken(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		token, err := s.IssueToken(r)
		require.NoError(t, err)
		w.WriteHeader(http.StatusBadRequest)
		fmt.Fprint(w, token)
	})), form(s.token("ann")))
	require.Zero(t, s.count(fmt.Sprintf(`http_response WHERE position('%s' IN response) > 0`, again.Body)))
	require.Equal(t, 201, serve(s.RequireToken(s.order(nil)), form(again.Body.String())).Code)
}

func TestFormsAreComparedByContentHoweverTheyArrive(t *testing.T) {
	s := newSite(t)
	h := s.RequireToken(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		require.NoError(t, r.ParseMultipartForm(1<<20))
		fmt.Fprint(w, r.PostForm["sku"])
	}))
	for _, earlier := range []func(*http.Request) error{
		func(*http.Request) error { return nil },
		(*http.Request).ParseForm,
		func(r *http.Request) error { return r.ParseMultipartForm(1 << 20) },
	} {
		token := s.token("ann")
		submit := func(sku, photo string) *http.Request {
			var body strings.Builder
			parts := multipart.NewWriter(&body) // With a new boundary.
			require.NoError(t, parts.WriteField(httponce.TokenField, token))
			require.NoError(t, parts.WriteField("sku", sku))
			file, err := parts.CreateFormFile("photo", "photo.png")
			require.NoError(t, err)
			fmt.Fprint(file, photo)
			require.NoError(t, parts.Close())
			r := post(body.String(), "Content-Type", parts.FormDataContentType())
			require.NoError(t, earlier(r))
			return r
		}
		require.Equal(t, "[lamp]", serve(h, submit("lamp", "front")).Body.String())
		require.Equal(t, "true", serve(h, submit("lamp", "front")).Header().Get(replayedHeader))
		requireProblem(t, serve(h, submit("desk", "front")), 422, "another")
		requireProblem(t, serve(h, submit("lamp", "back")), 422, "another")
	}
}
