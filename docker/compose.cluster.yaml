# Two replicas behind nginx, sharing PostgreSQL and a data volume, with jobs on Dask.
# It needs STATSERVE_API_KEYS, and a POSTGRES_PASSWORD of letters and digits.
name: statserve-cluster

x-image: &image
  image: statserve
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  init: true
  restart: unless-stopped

# Dask runs whatever it is sent, so it is on a network with no way in or out.
x-dask: &dask
  <<: *image
  pull_policy: never  # The service `statserve` builds it. Only one may, or their tags collide.
  networks: [compute]
  environment:
    NUMBA_CACHE_DIR: /tmp/kernels
  healthcheck:
    disable: true

services:
  proxy:
    image: nginx:1.29-alpine
    ports: ["127.0.0.1:8000:8000"]
    volumes: [./nginx.conf:/etc/nginx/conf.d/default.conf:ro]
    networks: [front]
    depends_on: [statserve]
    restart: unless-stopped

  statserve:
    <<: *image
    build: ..
    environment:
      STATSERVE_API_KEYS: ${STATSERVE_API_KEYS:?Set it to name:secret}
      STATSERVE_DATABASE_URL: postgresql://statserve:${POSTGRES_PASSWORD:?Set it}@postgres/statserve
      STATSERVE_DASK_SCHEDULER: tcp://scheduler:8786
    volumes: [data:/data]
    networks: [front, store, compute]
    stop_grace_period: 30s
    deploy:
      replicas: 2
    depends_on:
      postgres:
        condition: service_healthy

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: statserve
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it}
    volumes: [database:/var/lib/postgresql/data]
    networks: [store]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=statserve]
      interval: 3s
      retries: 20
    restart: unless-stopped

  scheduler:
    <<: *dask
    command: [dask, scheduler, --no-dashboard]

  worker:
    <<: *dask
    command: [dask, worker, tcp://scheduler:8786, --no-dashboard]
    deploy:
      replicas: 2

networks:
  front:
  store:
    internal: true
  compute:
    internal: true

volumes:
  data:
  database:
