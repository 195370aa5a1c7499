// For `try-installs`, and for the size of the download.

import { open } from "foreshore";

globalThis.greet = async (url, token) => {
  const db = await open("notes", { url, token });
  await db.ready();
  await db.put("notes", "greeting", "hello", { wait: true });
  await db.close();
};
