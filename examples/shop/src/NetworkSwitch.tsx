// The page's side of network-switch.js. The edge is not told: it finds that its connection has gone.

import { useEffect, useState } from "react";

export const upstreamOf = (user: string) => `ws://${location.host}/connect?${new URLSearchParams({ user })}`;

async function request(method: string, user: string): Promise<boolean> {
  const response = await fetch(`/network?${new URLSearchParams({ user })}`, { method });
  return response.json();
}

export function NetworkSwitch({ user, onError }: { user: string; onError: (error: Error) => void }) {
  const [isOn, setOn] = useState(true);
  useEffect(() => void request("GET", user).then(setOn, onError), [user, onError]);

  async function toggle() {
    setOn(await request(isOn ? "DELETE" : "PUT", user));
    // A browser sends this when a real network returns, and the edge then reconnects at once.
    if (!isOn) dispatchEvent(new Event("online"));
  }

  return (
    <button role="switch" aria-checked={isOn} onClick={() => toggle().catch(onError)}>
      Network
    </button>
  );
}
