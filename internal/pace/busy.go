package pace

import "errors"

// ErrBusy is wrapped by a publisher's error for an event that it had no time
// left to send to a slow or throttled broker. Nothing failed, and the publisher
// does the waiting, so its caller may try again at once.
var ErrBusy = errors.New("not sent yet")
