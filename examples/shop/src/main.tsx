import { createRoot } from "react-dom/client";

import { currentUser, signIn } from "./auth";
import { openShop } from "./db";
import { Shop } from "./Shop";

const root = createRoot(document.getElementById("root")!);

function Welcome({ error }: { error?: Error }) {
  return (
    <main className="welcome">
      <h1>Harbour Stores</h1>
      <p>A shop that goes on selling when the network is down.</p>
      {error && <p role="alert">{error.message}</p>}
      <button onClick={() => signIn().catch(fail)}>Sign in</button>
      <small>Any name and password will do. Use another name in a second window.</small>
    </main>
  );
}

function fail(error: Error) {
  root.render(<Welcome error={error} />);
}

async function start() {
  const user = await currentUser();
  if (!user) return root.render(<Welcome />);
  const { iss, sub } = user.profile;
  root.render(<Shop db={await openShop(iss, sub)} user={sub} />);
}

start().catch(fail);
