package charge

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/pgonce/pgonce/inbox"
)

// ErrUnavailable means that the outcome is unknown: the card may have been charged.
var ErrUnavailable = errors.New("the payment provider is unavailable")

// Provider is a payment service that answers a repeated Idempotency-Key with
// its first answer.
type Provider struct {
	URL string
}

// Result is the provider's final word. Its Status is "paid" or "declined".
type Result struct {
	ID     string `json:"id"`
	Status string `json:"status"`
}

// Charge asks for a payment. A declined card is a result, not an error.
func (p Provider) Charge(ctx context.Context, key, orderID string, cents int64) (Result, error) {
	form := url.Values{"order": {orderID}, "cents": {strconv.FormatInt(cents, 10)}}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, p.URL+"/charges", strings.NewReader(form.Encode()))
	if err != nil {
		return Result{}, err
	}
	request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	request.Header.Set("Idempotency-Key", key)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return Result{}, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	defer response.Body.Close()

	switch code := response.StatusCode; {
	// A conflict says that an earlier try with this key is still running.
	case code >= http.StatusInternalServerError, code == http.StatusTooManyRequests, code == http.StatusConflict:
		return Result{}, fmt.Errorf("%w: %s", ErrUnavailable, response.Status)
	case code != http.StatusOK:
		return Result{}, inbox.Permanent(fmt.Errorf("the payment provider refuses the request: %s", response.Status))
	}
	var result Result
	if err := json.NewDecoder(io.LimitReader(response.Body, 64<<10)).Decode(&result); err != nil {
		return Result{}, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	return result, nil
}
