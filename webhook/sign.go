package webhook

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// minKeyBytes keeps out secrets that can be guessed from one signed request.
const minKeyBytes = 16

func parseSecrets(secrets []string) (keys [][]byte, _ error) {
	for i, secret := range secrets {
		key, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.TrimPrefix(strings.TrimSpace(secret), "whsec_"), "="))
		if err != nil || len(key) < minKeyBytes {
			return nil, fmt.Errorf("webhook: secret %d of Config.Secrets is not whsec_ and at least %d bytes in base64: "+
				"make one with `echo whsec_$(openssl rand -base64 32)`", i+1, minKeyBytes)
		}
		keys = append(keys, key)
	}
	return keys, nil
}

// sign adds the headers of the Standard Webhooks specification. The time is the
// attempt's, because receivers refuse an old one as a replay.
func sign(header http.Header, keys [][]byte, id string, now time.Time, body []byte) {
	timestamp := strconv.FormatInt(now.Unix(), 10)
	header.Set("Webhook-Id", id)
	header.Set("Webhook-Timestamp", timestamp)
	var signatures []string
	for _, key := range keys {
		mac := hmac.New(sha256.New, key)
		mac.Write([]byte(id + "." + timestamp + "."))
		mac.Write(body)
		signatures = append(signatures, "v1,"+base64.StdEncoding.EncodeToString(mac.Sum(nil)))
	}
	if len(signatures) > 0 {
		header.Set("Webhook-Signature", strings.Join(signatures, " "))
	}
}
