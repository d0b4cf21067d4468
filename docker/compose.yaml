# One node, on SQLite.
#   STATSERVE_API_KEYS=team:$(openssl rand -hex 24) docker compose -f docker/compose.yaml up
name: statserve

services:
  statserve:
    build: ..
    image: statserve
    environment:
      STATSERVE_API_KEYS: ${STATSERVE_API_KEYS:?Set it to name:secret}
    ports: ["127.0.0.1:8000:8000"]
    volumes: [data:/data]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    init: true
    stop_grace_period: 30s
    restart: unless-stopped

volumes:
  data:
