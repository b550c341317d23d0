// @ts-check
// express-rate-limit at 20 calls per 2 s, with a path for each of its header styles.
const express = require("express");
const { rateLimit } = require("express-rate-limit");

/** @type {Record<string, false | "draft-6" | "draft-7" | "draft-8">} */
const styles = { legacy: false, "draft-6": "draft-6", "draft-7": "draft-7", "draft-8": "draft-8" };

const app = express();
for (const [path, standardHeaders] of Object.entries(styles)) {
  const limiter = rateLimit({
    windowMs: 2000,
    limit: 20,
    standardHeaders,
    legacyHeaders: !standardHeaders,
    keyGenerator: (/** @type {import("express").Request} */ request) => String(request.query.key),
  });
  app.get(`/${path}`, limiter, (_, /** @type {import("express").Response} */ response) => response.send("ok"));
}
const server = app.listen(Number(process.argv[2]), "127.0.0.1");
// Node closes an idle connection after 6 s, which is just when a worker that has waited three windows reuses it.
server.keepAliveTimeout = 120_000;
